"""The keys and values of decoding: one root, a branch per prompt, and a leaf per row."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from umbel.model import kernels
from umbel.model.tape import one_call
from umbel.native.attention import Span, Spans, attention_library
from umbel.sampling.prefill import Layers

_FIRST_LEAF_TOKENS = 64


class Branches:
    """The prompts' own tokens, padded to one length so that all groups read theirs in one call."""

    def __init__(self) -> None:
        self.layers: Layers = []
        self._lengths: dict[int, int] = {}  # by prompt, in the order of the layers' rows

    def __contains__(self, prompt: int) -> bool:
        return prompt in self._lengths

    def arrange(self, prompt_of_row: Sequence[int], new: Mapping[int, Layers]) -> None:
        """Hold just the prompts that rows still read. `new` has those not held so far."""
        prompts = list(dict.fromkeys(prompt_of_row))
        if set(prompts) != set(self._lengths):
            self._stack({p: new[p] if p in new else self._branch(p) for p in prompts})
        self._prompt_of_row = prompt_of_row
        if not self.layers:
            return
        # Rows are seated in a [prompts, seats] grid; the seats left over repeat row 0.
        key = self.layers[0][0]
        self._seats = max(Counter(prompt_of_row).values())
        next_seat = {prompt: n * self._seats for n, prompt in enumerate(self._lengths)}
        seat_of_row, row_of_seat = [], [0] * (len(prompts) * self._seats)
        for row, prompt in enumerate(prompt_of_row):
            seat_of_row.append(next_seat[prompt])
            row_of_seat[next_seat[prompt]] = row
            next_seat[prompt] += 1
        self._is_seated = row_of_seat == list(range(len(prompt_of_row)))
        self._seat_of_row = torch.tensor(seat_of_row, device=key.device)
        self._row_of_seat = torch.tensor(row_of_seat, device=key.device)
        lengths = list(self._lengths.values())
        is_even = min(lengths) == max(lengths)
        on_device = torch.tensor(lengths, device=key.device)
        self._mask = None if is_even else _mask(on_device, max(lengths), key)

    def attend(self, layer: int, query: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        if self._is_seated:
            return _attend_together(query, *self.layers[layer], scale, self._mask)
        seated = query.index_select(0, self._row_of_seat)
        found = _attend_together(seated, *self.layers[layer], scale, self._mask)
        return found[0].index_select(0, self._seat_of_row), found[1].index_select(
            0, self._seat_of_row
        )

    def spans(self, source: int) -> Iterator[Span]:
        """One for each run of rows that read the same prompt."""
        end, order = 0, list(self._lengths)
        for prompt, rows in groupby(self._prompt_of_row):
            first, end = end, end + len(list(rows))
            yield Span(source, order.index(prompt), 0, self._lengths[prompt], first, end)

    def _branch(self, prompt: int) -> Layers:
        row, length = list(self._lengths).index(prompt), self._lengths[prompt]
        place = slice(row, row + 1), slice(None), slice(length)
        return [(key[place], value[place]) for key, value in self.layers if length]

    def _stack(self, branches: dict[int, Layers]) -> None:
        self._lengths = {
            p: layers[0][0].shape[2] if layers else 0 for p, layers in branches.items()
        }
        longest = max(branches.values(), key=lambda layers: layers[0][0].shape[2] if layers else 0)
        self.layers = [
            (key.new_zeros(len(branches), *key.shape[1:]), v.new_zeros(len(branches), *v.shape[1:]))
            for key, v in longest
        ]
        for row, layers in enumerate(branches.values()):
            for (keys, values), (key, value) in zip(self.layers, layers, strict=False):
                keys[row, :, : key.shape[2]], values[row, :, : key.shape[2]] = key[0], value[0]


class Leaves:
    """Each row's own tokens. The rows in use are always the first ones."""

    def __init__(self, rows: int, max_tokens: int) -> None:
        self._layers: Layers = []
        self._rows, self._max_tokens = rows, max_tokens

    def move(self, sources: list[int], targets: list[int], tokens: int) -> None:
        for pair in self._layers if sources else ():
            for held in pair:
                held[targets, :, :tokens] = held[sources, :, :tokens]

    def begin_burst(self, lengths: list[int], device: torch.device) -> None:
        """`lengths` counts the tokens that each row holds."""
        self._lengths, self._written = lengths, 0  # the latter counts the burst's tokens
        self._longest, self._is_even = max(lengths), min(lengths) == max(lengths)
        self._rows_in_use = torch.arange(len(lengths), device=device)
        self._places = torch.tensor(lengths, device=device) - 1  # of each row's newest token

    def begin_token(self) -> None:
        self._longest, self._places = self._longest + 1, self._places + 1
        self._written += 1
        self._mask: Tensor | None = None

    def write(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add each row's newest token. Returns all that the layer holds, unused room included."""
        layer_held = self._with_room(layer, key, value)
        for held, new in zip(layer_held, (key, value), strict=True):
            if self._is_even:
                held[: len(new), :, self._longest - 1 : self._longest] = new
            else:  # `scatter_` would copy all of a bf16 `held` to fp32 and back
                held[self._rows_in_use, :, self._places] = new[:, :, 0]
        return layer_held

    def attend(self, layer: int, query: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        key, value = (held[: len(query), :, : self._longest] for held in self._layers[layer])
        if self._mask is None and not self._is_even:
            self._mask = _mask(self._places + 1, self._longest, key)
        return kernels.attend(query, key, value, scale, mask=self._mask)

    def spans(self, source: int) -> Iterator[Span]:
        for row, length in enumerate(self._lengths):
            yield Span(source, row, 0, length + self._written, row, row + 1)

    def _with_room(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer == len(self._layers):
            shape = self._rows, key.shape[1], 0
            self._layers.append(
                (key.new_zeros(*shape, key.shape[3]), value.new_zeros(*shape, value.shape[3]))
            )
        keys, values = self._layers[layer]
        if (held := keys.shape[2]) < self._longest:
            more = (0, 0, 0, min(max(2 * held, _FIRST_LEAF_TOKENS), self._max_tokens) - held)
            self._layers[layer] = pad(keys, more), pad(values, more)
        return self._layers[layer]


class DecodeLayout:
    """Forward passes of one new token per row. Layers are told apart by the order of calls."""

    def __init__(self, root: Layers, branches: Branches, leaves: Leaves) -> None:
        self._root, self._branches, self._leaves = root, branches, leaves
        self._layer = 0
        self._spans: Spans | None = None  # of the pass at hand

    def rewind(self) -> None:
        """Before each pass. One that is made twice writes the same keys to the same places."""
        self._layer, self._spans = 0, None

    @one_call
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # query: [rows, heads, 1, width]
        layer, self._layer = self._layer, self._layer + 1
        leaves = self._leaves.write(layer, key, value)
        library = attention_library(query, value)
        if not library:
            return self._attend_in_parts(layer, query, key.shape[1], scale)
        self._spans = self._spans or Spans(self._all_spans(len(query)))
        sources = [leaves, *(each[layer] for each in (self._branches.layers, self._root) if each)]
        output, _ = self._spans.attend(library, query.transpose(0, 2), sources, scale)
        return output.transpose(0, 2)

    def _all_spans(self, rows: int) -> Iterator[Span]:
        yield from self._leaves.spans(0)
        if self._branches.layers:
            yield from self._branches.spans(1)
        if self._root:
            yield Span(1 + bool(self._branches.layers), 0, 0, self._root[0][0].shape[2], 0, rows)

    def _attend_in_parts(self, layer: int, query: Tensor, key_heads: int, scale: float) -> Tensor:
        rows, heads, _, width = query.shape
        query = query.reshape(rows, key_heads, -1, width)  # [rows, key heads, sharers, width]
        parts = [self._leaves.attend(layer, query, scale)]
        if self._branches.layers:
            parts.append(self._branches.attend(layer, query, scale))
        if self._root:
            parts.append(_attend_together(query, *self._root[layer], scale, None))
        return kernels.merged_output(parts).to(query.dtype).reshape(rows, heads, 1, -1)


def _attend_together(
    query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Runs of rows share a row of `key`, and read it together. Nothing is copied."""
    rows, key_heads, sharers, width = query.shape
    # -> [rows of key, heads, rows in a run, width]
    together = query.reshape(key.shape[0], -1, key_heads * sharers, width).transpose(1, 2)
    output, logsumexp = kernels.attend(together, key, value, scale, mask=mask)
    return (
        output.transpose(1, 2).reshape(rows, key_heads, sharers, -1),
        logsumexp.transpose(1, 2).reshape(rows, key_heads, sharers),
    )


def _mask(lengths: Tensor, longest: int, like: Tensor) -> Tensor:
    """[rows, 1, 1, longest]. Finite, so a row with no keys gets no weight instead of NaN."""
    beyond = torch.arange(longest, device=like.device) >= lengths[:, None]
    return (beyond * (torch.finfo(like.dtype).min / 2)).to(like.dtype)[:, None, None]
