"""How big a pack is, and whether its layers are recomputed."""

from collections.abc import Sequence

from umbel.config.schema import MemoryConfig
from umbel.model.hardware import free_bytes
from umbel.model.packing import Member
from umbel.model.policy import Policy


def pack_budget(config: MemoryConfig, policy: Policy, members: Sequence[Member]) -> int:
    """Tokens per pack. It changes the rounding, so it never depends on what memory is free."""
    if config.pack_tokens:
        return config.pack_tokens
    usual = 1280 if policy.model.device.type == "cpu" else 8192
    # Every pack computes its prompts anew. Keep a prompt to a quarter of it.
    return max([usual, *(4 * len(member.prompt_ids) for member in members)])


def needs_checkpointing(config: MemoryConfig, policy: Policy, tokens: int) -> bool:
    """Whether to recompute layers for a pack of `tokens`. The gradient is the same either way."""
    if config.gradient_checkpointing != "auto":
        return config.gradient_checkpointing
    model = policy.model
    hidden = model.get_input_embeddings().weight.shape[-1]
    # A layer keeps about 10 vectors of the hidden size and 4 of the MLP's, 3 to 5 times as wide.
    activations = tokens * len(policy.layers) * 30 * hidden * model.dtype.itemsize
    return activations > free_bytes(model.device) / 2
