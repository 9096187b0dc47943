"""The model being trained: loading it, and getting log-probs from it quickly."""
