"""Compute prompts' keys and values once."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from umbel.model import kernels
from umbel.model.packing import Ids
from umbel.model.policy import Policy
from umbel.model.tree import Segment, Tree
from umbel.native.attention import Span, Spans, attention_library

# Per attention call of the model, in order: keys and values, each [rows, key heads, tokens, width].
# Empty where there are no tokens.
Layers = list[tuple[Tensor, Tensor]]


def prefill(policy: Policy, sequences: Sequence[Ids], root: Layers) -> list[Layers]:
    """The keys and values of `sequences`, each of which follows the tokens held in `root`."""
    bounds = list(pairwise(accumulate(map(len, sequences), initial=0)))
    keeper = _Keeper(Tree([Segment(start, end, end) for start, end in bounds]), root)
    offset = root[0][0].shape[2] if root else 0
    ids = [token_id for sequence in sequences for token_id in sequence]
    positions = [offset + n for sequence in sequences for n in range(len(sequence))]
    if ids:
        inputs = torch.tensor([[ids], [positions]], device=policy.model.device)
        policy.hidden_states({"input_ids": inputs[0], "position_ids": inputs[1]}, keeper)
    return [
        [(k[:, :, start:end], v[:, :, start:end]) for k, v in keeper.layers if end > start]
        for start, end in bounds
    ]


def joined(first: Layers, second: Layers) -> Layers:
    if not first or not second:
        return first or second
    return [
        (torch.cat([key, more_key], 2), torch.cat([value, more_value], 2))
        for (key, value), (more_key, more_value) in zip(first, second, strict=True)
    ]


class _Keeper:
    def __init__(self, tree: Tree, root: Layers) -> None:
        self.layers: Layers = []
        self._tree, self._root = tree, root

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        root = self._root[len(self.layers) :][:1]
        self.layers.append((key.contiguous(), value.contiguous()))
        if library := attention_library(query, value):
            before = [Span(1, 0, 0, keys.shape[2], 0, query.shape[2]) for keys, _ in root]
            spans = Spans(before + self._tree.spans)
            return spans.attend(library, query, [self.layers[-1], *root], scale)[0]
        parts = [self._tree.attend_with_logsumexp(query, key, value, scale)]
        parts += [kernels.attend(query, *pair, scale) for pair in root]
        return kernels.merged_output(parts).to(query.dtype)
