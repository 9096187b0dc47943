"""From rows of data to prompts."""
