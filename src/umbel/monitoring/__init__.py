"""Listeners to the training loop."""
