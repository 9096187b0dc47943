"""The switches of the fast paths."""

from umbel.config.table import Table


class ExecutionConfig(Table):
    """Each fast path runs where it applies, if it passes its trial at start-up. `false` switches
    one off, which changes speed, memory and rounding only. `model.fast_path` is the switch for
    sharing prompts. See [The fast path](fast-path.md)."""

    shared_completions: bool = True
    """In the update, compute once what a group's completions begin with alike."""
    shared_rows: bool = True
    """On a CPU, sample a group's completions as one row until their tokens differ."""
    speculation: bool = True
    """On a CPU, when few rows are left, guess their next tokens from their group and prompt, and
    check several in one pass. The samples are the same."""
    shared_states: bool = True
    """Run a recurrent layer once over a prompt, and its completions from the state that it left."""
    episode_cache: bool = True
    """Keep an episode's KV cache between its turns, and prefill only the observation."""
    shared_products: bool = True
    """Where tree attention cannot serve a model, still multiply each distinct token once."""
    shared_prefill: bool = True
    """And prefill each of its prompts once, by copying the model's own cache."""
    chunked_head: bool = True
    """Compute logits for completion tokens only, a few at a time."""
    linear_head: bool = True
    """Cut a head that is one linear layer by vocabulary, and recompute it in the backward pass."""
    fused_norms: bool = True
    """Compute an RMS norm in one kernel."""
    fused_lora: bool = True
    """Scale and add a LoRA product as it is made."""
    fused_optimizer: bool = True
    """Run AdamW in one kernel, on a CPU and on CUDA."""
    split_masters: bool = True
    """On a CPU and on CUDA, keep a bf16 weight's fp32 master as that weight and 16 more bits."""
    skip_zero_advantage: bool = True
    """Leave completions that have no gradient out of the update."""
    flash_attention: bool = True
    """On CUDA from Ampere on, flash attention in the update and the prefill."""
    flash_decoding: bool = True
    """The same in decoding."""
    cuda_graphs: bool = True
    """On CUDA, launch a decode step as one graph."""
    bucketed_updates: bool = True
    """On a Mac, pad forward passes to a few sizes, as MPS keeps a compiled graph for each shape."""
    c_kernels: bool = True
    """On an x86 CPU under Linux, umbel's own kernels."""
    repacked_weights: bool = True
    """On a CPU, decode from a copy of the weights that is laid out for few rows."""
    activation_reuse: bool = True
    """On a CPU, the update reuses the sampler's forward pass. See `memory.replay_gigabytes`."""
    keep_memory: bool = True
    """On a CPU with glibc, freed memory stays with the process until the run ends. Not under
    FSDP."""
