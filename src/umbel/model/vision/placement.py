"""Where the images lie in one forward pass, and the language model's inputs with them in place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from umbel.images import Image, ImageToken, images_in
from umbel.model.attention.interface import AttentionBackend
from umbel.model.forwards import forwards_replaced
from umbel.model.head import decoder_of
from umbel.model.packing import MicroBatch
from umbel.model.vision.attention import Block, BothWays
from umbel.model.vision.features import EMBEDDINGS
from umbel.model.vision.tower import Tower
from umbel.system.transfers import upload


class Piece(NamedTuple):
    """The tokens `first:first + tokens` of `sequence`, which lie in the pass's row from `start` on.
    Any beyond the sequence's end are text. `path` is where those before them lie, if they do."""

    sequence: Sequence[int]
    first: int
    tokens: int
    start: int
    path: Sequence[range] = ()


def pieces_of_tree(micro_batch: MicroBatch) -> Iterator[Piece]:
    positions, above = micro_batch.inputs["position_ids"][0].tolist(), list[Any]()
    for segment in (each for each in micro_batch.segments if each.end > each.start):
        above = [each for each in above if each.subtree_end > segment.start]
        sample = micro_batch.samples[micro_batch.owners[segment.start]]
        path = [range(each.start, each.end) for each in above]
        sequence, count = sample.prompt_ids + sample.completion_ids, segment.end - segment.start
        yield Piece(sequence, positions[segment.start], count, segment.start, path)
        above.append(segment)


def shift_after(tower: Tower | None, ids: Sequence[int]) -> int:
    """How far the positions of the text that follows `ids` are from its places."""
    return sum(tower.layout(image).shift for image in images_in(ids)) if tower else 0


class Placement:
    def __init__(self, tower: Tower, pieces: Sequence[Piece], width: int) -> None:
        self._tower, self._width = tower, width
        self._places: list[int] = []  # of the images' tokens
        self._runs: list[tuple[Image, slice]] = []  # the rows of features that go there
        self._blocks: list[Block] = []
        self._shifts = np.zeros(width, np.int64)
        self._offsets: list[tuple[range, np.ndarray]] = []
        for piece in pieces:
            self._add(piece)

    def attention(self, backend: AttentionBackend) -> AttentionBackend:
        return BothWays(backend, self._blocks) if self._blocks else backend

    def applied(self, model: Any) -> AbstractContextManager[None]:
        decoder = decoder_of(model)
        forward: Callable[..., Any] = decoder.forward
        return forwards_replaced({decoder: lambda *a, **given: forward(*a, **self._filled(given))})

    def _add(self, piece: Piece) -> None:
        sequence, first, count, start, path = piece
        tower, before = self._tower, sequence[:first]
        shift, at = shift_after(tower, before), start
        self._shifts[start : start + count] = shift
        for key, run in groupby(enumerate(sequence[first : first + count]), _run_of):
            tokens: list[Any] = [token for _, token in run]
            places, at = range(at, at + len(tokens)), at + len(tokens)
            if key is None:
                continue
            image, rows = tokens[0].image, slice(tokens[0].number, tokens[-1].number + 1)
            layout = tower.layout(image)
            self._places += places
            self._runs.append((image, rows))
            if layout.offsets is not None:
                self._offsets.append((places, layout.offsets[:, rows]))
            if rows.stop == len(tower.features(image)[EMBEDDINGS]):
                self._shifts[at : start + count] += layout.shift
            if layout.both_ways:
                seen = [*(place for each in path for place in each), *range(start, at)]
                self._blocks.append(Block(np.array(seen), len(tokens)))

    def _filled(self, given: dict[str, Any]) -> dict[str, Any]:
        embeddings: Tensor = given["inputs_embeds"]
        device, given = embeddings.device, dict(given)
        if self._offsets:
            table = np.tile(self._shifts, (len(self._offsets[0][1]), 1))
            for places, offsets in self._offsets:
                table[:, places.start : places.stop] += offsets
            given["position_ids"] = given["position_ids"] + upload(table[:, None], device)
        elif self._shifts.any():
            given["position_ids"] = given["position_ids"] + upload(self._shifts[None], device)
        if not self._runs:
            return given
        indices = upload(self._places, device, torch.long)
        features = [(self._tower.features(image), rows) for image, rows in self._runs]
        for key in features[0][0]:
            values = torch.cat([each[key][rows] for each, rows in features]).to(embeddings)
            if key == EMBEDDINGS:
                given[key[0]] = embeddings.index_copy(1, indices, values[None])
            else:
                given[key[0]] = [*(given.get(key[0]) or ()), values]
        is_image = torch.zeros(1, self._width, dtype=torch.bool, device=device)
        masks = self._tower.layout(self._runs[0][0]).masks
        return given | dict.fromkeys(masks, is_image.index_fill(1, indices, True))


def _run_of(numbered: tuple[int, int]) -> tuple[Image, int] | None:
    """What the consecutive tokens of one image have in common."""
    place, token = numbered
    return (token.image, place - token.number) if type(token) is ImageToken else None
