"""Lay prompts and completions out for one forward pass: as a prefix tree, or as padded rows."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from umbel.images import has_images
from umbel.model.attention.tree import Segment, bucketed_tokens
from umbel.model.trie import Ids, shared_length, trie_nodes, trie_tokens
from umbel.system.transfers import upload

ROOT = -1  # in place of a prompt's number, for what all prompts share


@dataclass(frozen=True)
class Sample:
    """A completion whose log-probs are wanted, and its place in the batch."""

    group: int
    index: int
    prompt_ids: Ids
    completion_ids: Ids
    wanted_mask: tuple[bool, ...] = ()  # if not all are wanted. The others' log-probs are 0

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.completion_ids)

    @property
    def has_images(self) -> bool:
        return has_images(self.prompt_ids + self.completion_ids)

    @property
    def leaf_ids(self) -> Ids:
        """The completion's last token predicts nothing, so the model never reads it."""
        return self.completion_ids[:-1]


class DistinctTokens(NamedTuple):
    """Of padded rows. Two tokens are the same if all up to them is."""

    first: Tensor  # [distinct]: where each is first found, counting through the rows
    copies: Tensor  # [rows, width]: which of them each token is


class MicroBatch:
    """The inputs of one forward pass. Its log-probs are the samples' tokens, end to end."""

    def __init__(
        self,
        samples: Sequence[Sample],
        inputs: dict[str, Tensor],  # for the model, each [rows, width]
        sources: list[int],  # per completion token, the flat position that predicts it
        segments: Sequence[Segment] = (),  # of a tree; padded rows have none
        owners: Sequence[int] = (),  # per token of a tree, the number of a sample that has it
    ) -> None:
        self.samples, self.inputs, self.segments, self.owners = samples, inputs, segments, owners
        self.distinct: DistinctTokens | None = None  # if rows are to share their products
        self.is_precomputed = False  # whether the plan's speed-ups hold its forward pass
        target_ids = [i for sample in samples for i in sample.completion_ids]
        mask = [m for s in samples for m in s.wanted_mask or [True] * len(s.completion_ids)]
        mask = mask if any(mask) else [True] * len(mask)
        # The head is asked only for the wanted log-probs, and for each once.
        asked: dict[tuple[int, int], int] = {}
        places = [
            asked.setdefault(pair, len(asked) + 1) if is_wanted else 0
            for pair, is_wanted in zip(zip(sources, target_ids, strict=True), mask, strict=True)
        ]
        self.sources, self.target_ids = (torch.tensor([pair[n] for pair in asked]) for n in (0, 1))
        self._places = torch.tensor(places) if len(asked) < len(places) else None

    @property
    def tokens(self) -> int:
        """As many as would take the same memory if nothing were shared among rows."""
        return _held_tokens(self.inputs["input_ids"].numel(), self.computed_tokens)

    @property
    def computed_tokens(self) -> int:
        """How many go through the model's products."""
        return len(self.distinct.first) if self.distinct else self.inputs["input_ids"].numel()

    def bucketed(self) -> "MicroBatch":
        """A tree with tokens and log-probs added at its end, to one of a few sizes."""

        def padded(values: Tensor) -> Tensor:
            return pad(values, (0, bucketed_tokens(values.shape[-1]) - values.shape[-1]))

        other = copy.copy(self)
        if self.segments:
            other.inputs = {name: padded(tensor) for name, tensor in self.inputs.items()}
            other.sources, other.target_ids = padded(self.sources), padded(self.target_ids)
        return other

    def spread(self, values: Tensor) -> Tensor:
        """From [..., sources] to [..., completion tokens], with zeros for the unwanted ones."""
        if self._places is None:
            return values
        return pad(values, (1, 0)).index_select(-1, upload(self._places, values.device))

    def split(self, values: Tensor) -> Sequence[Tensor]:
        """Each sample's part of `values`: [tokens]."""
        return values.split([len(m.completion_ids) for m in self.samples]) if self.samples else ()


def rooted_tokens(prompts: Sequence[Ids]) -> int:
    """Their tokens, with the root that all share counted once."""
    return sum(map(len, prompts)) - shared_length(prompts) * (len(prompts) - 1)


def as_trees(
    samples: Sequence[Sample], budget: int, fewest_saved: int | None = None
) -> Iterator[MicroBatch]:
    """Micro-batches of at most `budget` tokens, or of one completion. Groups stay whole where they
    fit. `fewest_saved` is that of their completions' tries."""
    current: list[Sample] = []
    for group in _groups(samples):
        for part in _split(group, budget, fewest_saved):
            if current and _tree_tokens(current + part, fewest_saved) > budget:
                yield as_tree(current, fewest_saved)
                current = []
            current += part
    if current:
        yield as_tree(current, fewest_saved)


def as_tree(samples: Sequence[Sample], fewest_saved: int | None = None) -> MicroBatch:
    groups = _groups(samples)
    root = shared_length([group[0].prompt_ids for group in groups])
    ids, positions, owners = list(samples[0].prompt_ids[:root]), list(range(root)), [0] * root
    segments, sources, number = [Segment(0, root, _tree_tokens(samples, fewest_saved))], [], 0
    for group in groups:
        prompt_ids, leaves, start = group[0].prompt_ids, [m.leaf_ids for m in group], len(ids)
        ids += prompt_ids[root:]
        positions += range(root, len(prompt_ids))
        owners += [number] * (len(ids) - start)
        # Each sample's tokens, from its prompt's last on. A prompt may be all root.
        paths = [[(len(ids) if len(ids) > start else root) - 1] for _ in group]
        spans = [(start, len(ids), list(range(len(group))))]
        for members, first, end in trie_nodes(leaves, fewest_saved):
            start = len(ids)
            ids += leaves[members[0]][first:end]
            positions += range(len(prompt_ids) + first, len(prompt_ids) + end)
            owners += [number + members[0]] * (end - first)
            spans.append((start, len(ids), members))
            for member in members:
                paths[member] += range(start, len(ids))
        segments += [Segment(a, b, max(b, *(paths[m][-1] + 1 for m in own))) for a, b, own in spans]
        sources += [place for path in paths for place in path]
        number += len(group)
    inputs = {"input_ids": torch.tensor([ids]), "position_ids": torch.tensor([positions])}
    return MicroBatch(samples, inputs, sources, segments, owners)


def as_padded_batches(samples: Sequence[Sample], budget: int) -> Iterator[MicroBatch]:
    """Rows of similar length together, at most `budget` tokens with their padding, or one row."""
    waiting = sorted(samples, key=lambda sample: -sample.length)
    while waiting:
        rows = max(1, budget // waiting[0].length)
        yield as_rows(waiting[:rows])
        waiting = waiting[rows:]


def as_rows(samples: Sequence[Sample]) -> MicroBatch:
    """One row each, padded on the right, where a causal model cannot see it."""
    width = max(sample.length for sample in samples)
    ids = torch.zeros(len(samples), width, dtype=torch.long)
    mask = torch.zeros_like(ids)
    sources: list[int] = []
    for row, sample in enumerate(samples):
        ids[row, : sample.length] = torch.tensor(sample.prompt_ids + sample.completion_ids)
        mask[row, : sample.length] = 1
        first = row * width + len(sample.prompt_ids) - 1
        sources += range(first, first + len(sample.completion_ids))
    return MicroBatch(samples, {"input_ids": ids, "attention_mask": mask}, sources)


def as_sharing_batches(samples: Sequence[Sample], budget: int) -> Iterator[MicroBatch]:
    """Padded rows that know their distinct tokens, with a group's rows side by side."""
    current: list[Sample] = []
    for sample in sorted(samples, key=lambda s: (-len(s.prompt_ids), s.group, -s.length)):
        more = [*current, sample]
        padded = len(more) * max(each.length for each in more)
        if current and _held_tokens(padded, _tree_tokens(more, None)) > budget:
            yield as_sharing_rows(current)
            current = []
        current.append(sample)
    if current:
        yield as_sharing_rows(current)


def as_sharing_rows(samples: Sequence[Sample]) -> MicroBatch:
    micro_batch = as_rows(samples)
    copies = torch.zeros_like(micro_batch.inputs["input_ids"])  # nothing reads the padding
    trie: dict[tuple[int, int], int] = {}  # a token's number, by its parent's and its id
    first: list[int] = []
    for row, sample in enumerate(samples):
        path = [-1]
        for place, token_id in enumerate(sample.prompt_ids + sample.leaf_ids):
            path.append(trie.setdefault((path[-1], token_id), len(trie)))
            if len(trie) > len(first):
                first.append(row * copies.shape[1] + place)
        copies[row, : len(path) - 1] = torch.tensor(path[1:])
    micro_batch.distinct = DistinctTokens(torch.tensor(first), copies)
    return micro_batch


def _held_tokens(padded: int, distinct: int) -> int:
    """About two thirds of a layer's activations are its MLP's, which rows share."""
    return (padded + 2 * distinct) // 3


def _groups(samples: Sequence[Sample]) -> list[list[Sample]]:
    return [list(group) for _, group in groupby(samples, key=lambda sample: sample.group)]


def _tree_tokens(samples: Sequence[Sample], fewest_saved: int | None) -> int:
    groups = _groups(samples)
    below = (trie_tokens([each.leaf_ids for each in group], fewest_saved) for group in groups)
    return rooted_tokens([group[0].prompt_ids for group in groups]) + sum(below)


def _split(group: list[Sample], budget: int, fewest_saved: int | None) -> list[list[Sample]]:
    """The group in few parts that each fit `budget`, longest completions first."""
    group = sorted(group, key=lambda sample: -sample.length)
    if _tree_tokens(group, fewest_saved) <= budget:
        return [group]
    parts: list[list[Sample]] = []
    for sample in group:
        for part in parts:
            if _tree_tokens([*part, sample], fewest_saved) <= budget:
                part.append(sample)
                break
        else:
            parts.append([sample])
    return parts
