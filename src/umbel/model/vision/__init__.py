"""Images on their way into the language model: features, positions and attention."""
