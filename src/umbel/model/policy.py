"""The model as a function from a pack to log-probs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from umbel.model.attention import Layout, attention_configs, umbel_attention
from umbel.model.forwards import forwards_replaced
from umbel.model.head import Head
from umbel.model.limits import Limit, length_limit
from umbel.model.packing import Member, Pack, padded_packs, tree_packs
from umbel.model.recording import Recording
from umbel.model.replay import Replay
from umbel.model.wiring import Wiring, find_wiring

_SMALL_PACK_TOKENS = 512


class Policy(nn.Module):
    def __init__(self, model: Any, temperature: float = 1.0) -> None:
        super().__init__()
        self.model = model
        self.head = Head(model)
        self.temperature = temperature
        self.fast = False  # until `paths.choose_path` has compared it with the model's own forward
        self.limit: Limit = length_limit(model.config)
        self.layers = _layers(model)
        self.recording: Recording | None = None  # of the sampler's passes, where that is in use
        self.tape_matched = False  # whether a decoding tape has given the model's own bits
        self._configs = attention_configs(model)

    @cached_property
    def wiring(self) -> Wiring:
        """Only a CPU's fast paths use it."""
        on_cpu = self.model.device.type == "cpu"
        return find_wiring(self.model, self.layers) if on_cpu else Wiring({}, {}, [])

    def stop_recording(self) -> bool:
        """For the rest of the run. Returns whether it was recording."""
        recording, self.recording = self.recording, None
        if recording:
            recording.clear()
        return recording is not None

    def for_model(self, twin: Any) -> "Policy":
        """One that takes the same path, for a copy of the model."""
        other = Policy(twin, self.temperature)
        other.fast, other.head.separate = self.fast, self.head.separate
        other.head.linear = self.head.linear and twin.get_output_embeddings()
        return other

    @torch.no_grad()
    def logprobs(self, members: Sequence[Member], temperature: float) -> list[Tensor]:
        """Each member's, in order, at another temperature and without a gradient."""
        found: dict[Member, Tensor] = {}
        usual, self.temperature = self.temperature, temperature
        try:
            for pack in self.packs(members, _SMALL_PACK_TOKENS):
                found |= zip(pack.members, pack.split(self(pack)), strict=True)
        finally:
            self.temperature = usual
        return [found[member] for member in members]

    def forward(
        self, pack: Pack, checkpointing: bool = False, with_entropy: bool = False
    ) -> Tensor:
        """The fp32 log-probs of the pack's completion tokens: [tokens]. `with_entropy` stacks the
        entropy at each of them under those: [2, tokens]."""
        device = self.model.device
        inputs = {name: tensor.to(device) for name, tensor in pack.inputs.items()}
        with forwards_replaced(self._layer_forwards(pack, checkpointing)):
            hidden = self.hidden_states(inputs, pack.tree)  # [rows, width, hidden]
        hidden = hidden.flatten(0, 1).index_select(0, pack.sources.to(device))
        return self.head.logprobs(
            hidden, pack.target_ids.to(device), self.temperature, with_entropy
        )

    def hidden_states(self, inputs: dict[str, Tensor], layout: Layout | None) -> Tensor:
        """The decoder's output, with the model's own attention if there is no `layout`."""
        keywords = {} if layout is None else {"umbel_layout": layout}
        with self._attention(layout):
            return self.head.hidden_states(**inputs, **keywords)

    def logits(self, inputs: dict[str, Tensor], layout: Layout) -> Tensor:
        """Every position's logits, for decoding: [rows, width, vocabulary]."""
        with self._attention(layout):
            return self.model(**inputs, use_cache=False, umbel_layout=layout).logits

    def packs(self, members: Sequence[Member], budget: int) -> Iterator[Pack]:
        """`members` cut into forward passes, each on the path that is exact for its length.
        Those that can be replayed come first."""
        within = [member for member in members if member.length <= self.limit.tokens]
        beyond = [member for member in members if member.length > self.limit.tokens]
        recorded = {each for each in within if self.recording and self.recording.holds(each)}
        for pack in tree_packs([each for each in within if each in recorded], budget):
            pack.replays = True
            yield pack
        within = [member for member in within if member not in recorded]
        yield from (tree_packs if self.fast else padded_packs)(within, budget)
        # Apart even on the plain path: past a RoPE threshold, one long row changes its whole batch.
        yield from padded_packs(beyond, budget)

    def _layer_forwards(
        self, pack: Pack, checkpointing: bool
    ) -> Mapping[nn.Module, Callable[..., Any]]:
        if pack.replays and self.recording and torch.is_grad_enabled():
            attention = partial(self._attention, pack.tree)
            return Replay(self.model, self.recording, pack, attention).forwards()
        return {
            layer: partial(self._checkpointed, layer.forward, pack.tree)
            for layer in (self.layers if checkpointing else ())
        }

    def _attention(self, layout: Layout | None) -> AbstractContextManager[None]:
        return nullcontext() if layout is None else umbel_attention(self._configs)

    def _checkpointed(
        self, forward: Callable[..., Any], layout: Layout | None, *args: Any, **kwargs: Any
    ) -> Any:
        def run(*args: Any) -> Any:  # again in the backward pass, when `forward` has long returned
            with self._attention(layout):
                return forward(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


def _layers(model: Any) -> list[nn.Module]:
    names = getattr(model, "_no_split_modules", None) or ()
    marked = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    return marked or [module for module in model.modules() if type(module).__name__ in names]
