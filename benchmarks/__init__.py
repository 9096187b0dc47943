"""umbel against TRL on the same work. Run `make benchmark`."""
