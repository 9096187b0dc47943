"""The model as a function from a micro-batch to log-probs, computed as an execution plan says.

Fast paths replace modules' `forward` for a while, each around those before it: `computing` for a
rollout or an update, then either `speedups.decoding` or, for a micro-batch, `forward`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from umbel.images import has_images
from umbel.model.attention.interface import AttentionBackend, attention_configs, umbel_attention
from umbel.model.attention.limits import Limit, length_limit
from umbel.model.attention.tree import Tree
from umbel.model.cpu.speedups import CpuSpeedups
from umbel.model.distinct import distinct_forwards
from umbel.model.forwards import decoder_layers, evaluating, forwards_replaced
from umbel.model.head import Head
from umbel.model.lora_products import fused_loras
from umbel.model.norms import fused_forwards
from umbel.model.packing import MicroBatch, Sample, as_padded_batches, as_sharing_batches, as_trees
from umbel.model.plan import ExecutionPlan
from umbel.model.quantizing import exact_quantized_layers
from umbel.model.recurrent.mixers import Mixers, Recurrence
from umbel.model.recurrent.tree import WholeRows, tree_levels
from umbel.model.rope import Rope
from umbel.model.speedups import Forwards, Speedups
from umbel.model.vision.features import own_inputs
from umbel.model.vision.placement import Piece, Placement, pieces_of_tree
from umbel.model.vision.tower import Tower
from umbel.system.transfers import upload

_SMALL_MICRO_BATCH_TOKENS = 512
Sharing = Callable[[], AbstractContextManager[None]]


class Policy(nn.Module):
    def __init__(
        self, model: Any, plan: ExecutionPlan, temperature: float = 1.0, tower: Tower | None = None
    ) -> None:
        super().__init__()
        self.model, self.plan, self.tower = model, plan, tower
        self.head = Head(model, plan)
        self.temperature = temperature
        self.limit: Limit = length_limit(model.config)
        self.rope = Rope(model)
        self.mixers = Mixers(model, plan.mixers)
        self.layers = decoder_layers(model)
        self._configs = attention_configs(model)
        self.speedups = (CpuSpeedups if model.device.type == "cpu" else Speedups)(model, plan)
        self._norms = fused_forwards(model, self.speedups.rms_norm) if plan.fused_norms else {}

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Around every use of it, the backward pass included. Outside this, where rewards and
        listeners run, the model is a stock one, and they may leave it in training mode."""
        with (
            evaluating(self.model),
            exact_quantized_layers(self.model),
            fused_loras(self.model) if self.plan.fused_lora else nullcontext(),
            forwards_replaced(self._norms),
        ):
            yield

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample], temperature: float) -> list[Tensor]:
        """Each sample's, in order, at another temperature and without a gradient."""
        found: dict[Sample, Tensor] = {}
        usual, self.temperature = self.temperature, temperature
        try:
            with self.computing():
                for micro_batch in self.micro_batches(samples, _SMALL_MICRO_BATCH_TOKENS):
                    found |= zip(
                        micro_batch.samples, micro_batch.split(self(micro_batch)), strict=True
                    )
        finally:
            self.temperature = usual
        return [found[sample] for sample in samples]

    def forward(
        self, micro_batch: MicroBatch, checkpointing: bool = False, with_entropy: bool = False
    ) -> Tensor:
        """The fp32 log-probs of the micro-batch's completion tokens: [tokens]. `with_entropy`
        stacks the entropy at each of them under those: [2, tokens]."""
        plan, count = self.plan, len(micro_batch.sources)
        micro_batch = micro_batch.bucketed() if plan.bucketed_updates else micro_batch
        tree = Tree(micro_batch.segments, plan) if micro_batch.segments else None
        inputs = {
            name: upload(tensor, self.model.device) for name, tensor in micro_batch.inputs.items()
        }
        placement, first = None, micro_batch.samples[:1]
        if tree:
            placement = self.placement(pieces_of_tree(micro_batch), inputs)
        elif self.tower and first and first[0].has_images:  # which is then alone
            ids = first[0].prompt_ids + first[0].completion_ids
            inputs = own_inputs(self.model, self.tower.processor, ids)
        sharing = partial(self._sharing, micro_batch, tree, self._recurrence(micro_batch))
        layers = self._layer_forwards(micro_batch, sharing, checkpointing)
        with (
            self.rope.pinned(max((each.length for each in micro_batch.samples), default=1)),
            forwards_replaced(layers),
            nullcontext() if layers and not tree else sharing(),
        ):
            hidden = self.hidden_states(inputs, tree, placement)  # [rows, width, hidden]
        sources, target_ids = (
            upload(t, hidden.device) for t in (micro_batch.sources, micro_batch.target_ids)
        )
        hidden = hidden.flatten(0, 1).index_select(0, sources)
        found = self.head.logprobs(hidden, target_ids, self.temperature, with_entropy)
        # The loss has a shape for each count of tokens, which costs nothing in main memory.
        return micro_batch.spread(found.cpu()[..., :count] if plan.bucketed_updates else found)

    def placement(self, pieces: Iterable[Piece], inputs: dict[str, Tensor]) -> Placement | None:
        """Of the images in a pass of one row, if it has any or follows any."""
        found = [piece for piece in pieces if has_images(piece.sequence)] if self.tower else []
        width = inputs["input_ids"].shape[1]
        return Placement(self.tower, found, width) if self.tower and found else None

    def hidden_states(
        self,
        inputs: dict[str, Tensor],
        backend: AttentionBackend | None,
        placement: Placement | None = None,
    ) -> Tensor:
        """The decoder's output, with the model's own attention if there is no `backend`."""
        backend = placement.attention(backend) if placement and backend else backend
        keywords = {} if backend is None else {"umbel_backend": backend}
        with self._attention(backend), self._placed(placement):
            return self.head.hidden_states(**inputs, **keywords)

    def logits(self, inputs: dict[str, Tensor], backend: AttentionBackend) -> Tensor:
        """Every position's logits, for decoding: [rows, width, vocabulary]."""
        with self._attention(backend):
            return self.model(**inputs, use_cache=False, umbel_backend=backend).logits

    def micro_batches(self, samples: Sequence[Sample], budget: int) -> Iterator[MicroBatch]:
        """`samples` cut into forward passes, each on the path that is exact for its length.
        Those that are precomputed come first."""
        alone = dict.fromkeys(filter(self._needs_own_forward, samples) if self.tower else ())
        samples = [sample for sample in samples if sample not in alone] if alone else samples
        within = [sample for sample in samples if sample.length <= self.limit.tokens]
        beyond = [sample for sample in samples if sample.length > self.limit.tokens]
        trees = partial(as_trees, fewest_saved=self.plan.fewest_saved_tokens)
        for alike in self.rope.apart(filter(self.is_precomputed, within)):
            for micro_batch in trees(alike, budget):
                micro_batch.is_precomputed = True
                yield micro_batch
        as_padded = as_sharing_batches if self.plan.shared_products else as_padded_batches
        as_padded = as_padded if self.plan.padded_rows else _each_alone
        for alike in self.rope.apart(filterfalse(self.is_precomputed, within)):
            yield from (trees if self.plan.shared_prompts else as_padded)(alike, budget)
        for alike in self.rope.apart(beyond):
            yield from as_padded(alike, budget)
        yield from _each_alone([*alone], budget)

    def _needs_own_forward(self, sample: Sample) -> bool:
        if not self.tower or not sample.has_images:
            return False
        return not self.tower.is_shared or sample.length > self.limit.tokens

    def _placed(self, placement: Placement | None) -> AbstractContextManager[None]:
        return placement.applied(self.model) if placement else nullcontext()

    def is_precomputed(self, sample: Sample) -> bool:
        return self.speedups.has_precomputed(sample) and not self.rope.is_crossed_by(sample)

    def _layer_forwards(
        self, micro_batch: MicroBatch, sharing: Sharing, checkpointing: bool
    ) -> Forwards:
        if micro_batch.is_precomputed and torch.is_grad_enabled():
            return self.speedups.precomputed_layers(micro_batch, sharing)
        layers = self.layers if checkpointing else ()
        return {layer: partial(_checkpointed, layer.forward, sharing) for layer in layers}

    def _recurrence(self, micro_batch: MicroBatch) -> Recurrence | None:
        if not micro_batch.segments or not self.plan.mixers:
            return None
        make = tree_levels if self.plan.shared_states else WholeRows
        return make(micro_batch.segments, micro_batch.tokens, self.model.device)

    @contextmanager
    def _sharing(
        self, micro_batch: MicroBatch, tree: Tree | None, recurrence: Recurrence | None
    ) -> Iterator[None]:
        """Within this the layers share what the micro-batch's samples have in common."""
        names, distinct = self.plan.tokenwise, micro_batch.distinct
        with (
            self._attention(tree),
            self.mixers.following(recurrence) if recurrence else nullcontext(),
            forwards_replaced(distinct_forwards(self.model, names, distinct) if distinct else {}),
        ):
            yield

    def _attention(self, backend: AttentionBackend | None) -> AbstractContextManager[None]:
        return nullcontext() if backend is None else umbel_attention(self._configs)


def _each_alone(samples: Sequence[Sample], budget: int) -> Iterator[MicroBatch]:
    return as_padded_batches(samples, 0)


def _checkpointed(forward: Callable[..., Any], sharing: Sharing, *args: Any, **kwargs: Any) -> Any:
    def run(*args: Any) -> Any:  # again in the backward pass, when `forward` has long returned
        with sharing():
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
