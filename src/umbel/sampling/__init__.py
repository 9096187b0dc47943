"""Draw groups of completions from the model."""
