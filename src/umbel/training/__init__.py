"""Turn a batch into new weights."""
