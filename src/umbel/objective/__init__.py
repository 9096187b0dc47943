"""From scores to a loss: pure functions of numbers and tensors."""
