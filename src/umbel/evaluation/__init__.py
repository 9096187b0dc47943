"""Score the model on prompts it does not train on."""
