"""The sampler for any model: transformers' `generate` on padded rows. umbel picks the tokens."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from umbel.config.schema import SamplingConfig
from umbel.data.image_processor import ImageProcessor, image_token_id
from umbel.groups import Group
from umbel.images import has_images
from umbel.model.plan import ExecutionPlan
from umbel.model.rope import Rope
from umbel.model.trie import Ids
from umbel.model.vision.features import own_inputs
from umbel.sampling.engine import Request
from umbel.sampling.forking import prefilled_once
from umbel.sampling.legs import legs
from umbel.sampling.sequences import SequenceBatch, SequenceState
from umbel.system.transfers import upload

_UNCACHED_TOKENS = 1024  # in one pass, which makes logits for them all


class PlainEngine:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        end_ids: Collection[int],
        rows: int,
        plan: ExecutionPlan,
        images: ImageProcessor | None = None,
    ) -> None:
        self._plan, self._images, self._banned_id = plan, images, image_token_id(model.config)
        self._model, self._tokenizer, self._end_ids, self._rows = model, tokenizer, end_ids, rows

    def sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        sequences = SequenceBatch(requests, settings, self._tokenizer, self._end_ids)

        def batch_of(sequence: SequenceState) -> Hashable:
            if self._images and has_images(sequence.prompt_ids):  # their tensors do not stack
                return sequence
            return 0 if self._plan.pads_prompts else len(sequence.prompt_ids)

        for leg in legs(Rope(self._model), sequences):
            by_length = sorted(leg.all, key=lambda sequence: len(sequence.prompt_ids))
            for _, alike in groupby(by_length, key=batch_of):
                rows = list(alike)
                write = self._generate if self._plan.cached_sampling else self._reread
                for start in range(0, len(rows), self._rows):
                    write(leg, rows[start : start + self._rows])
        return sequences.groups()

    @torch.no_grad()
    def _reread(self, sequences: SequenceBatch, rows: list[SequenceState]) -> None:
        """For a model whose cache cannot be trusted. The prompts are of one length."""
        together = max(1, _UNCACHED_TOKENS // max(each.length + each.room for each in rows))
        for some in (rows[start : start + together] for start in range(0, len(rows), together)):
            while some := [each for each in some if each.ending is None]:
                read = [(*each.prompt_ids, *each.ids) for each in some]
                inputs = self._with_images({"input_ids": upload(read, self._model.device)}, read)
                logits = self._model(**inputs, use_cache=False).logits[:, -1]
                sequences.advance(some, logits, self._plan.library(logits), self._banned_id)

    def _with_images(self, inputs: dict[str, Tensor], rows: Sequence[Ids]) -> dict[str, Any]:
        return own_inputs(self._model, self._images, rows[0]) if has_images(rows[0]) else inputs

    def _generate(self, sequences: SequenceBatch, rows: list[SequenceState]) -> None:
        """A row that has ended goes on with the others, but must not outgrow the model's context.
        So if rows have room for different numbers of tokens, those that are left start again."""
        while rows := [each for each in rows if each.ending is None]:
            farthest = max(each.length + each.room for each in rows)
            self._generate_some(sequences, rows, farthest - max(each.length for each in rows))

    def _generate_some(
        self, sequences: SequenceBatch, rows: list[SequenceState], max_tokens: int
    ) -> None:
        def choose(_ids: Tensor, logits: Tensor) -> Tensor:
            """Scores that leave `generate`'s greedy choice only the token that was drawn."""
            live = [row for row, sequence in enumerate(rows) if sequence.ending is None]
            if live:
                sequences.advance(
                    [rows[row] for row in live],
                    logits[live],
                    self._plan.library(logits),
                    self._banned_id,
                )
            chosen = torch.tensor([[sequence.last_id] for sequence in rows], device=logits.device)
            return torch.zeros_like(logits).scatter(1, chosen, 1.0)

        def ended(ids: Tensor, _scores: Any, **_: Any) -> Tensor:
            return torch.tensor(
                [sequence.ending is not None for sequence in rows], device=ids.device
            )

        prompts = [(*sequence.prompt_ids, *sequence.ids) for sequence in rows]
        ids = torch.zeros(len(rows), max(map(len, prompts)), dtype=torch.long)  # padded on the left
        mask = torch.zeros_like(ids)
        for row, prompt in enumerate(prompts):
            ids[row, -len(prompt) :] = torch.tensor(prompt)
            mask[row, -len(prompt) :] = 1
        inputs = {
            "input_ids": ids.to(self._model.device),
            "attention_mask": mask.to(self._model.device),
        }
        forks = self._plan.shared_prefill and not has_images(prompts[0])
        with (
            _generation_config(self._model, max_new_tokens=max_tokens, pad_token_id=0),
            prefilled_once(self._model, prompts) if forks else nullcontext(),
        ):
            self._model.generate(
                **self._with_images(inputs, prompts),
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([ended]),
            )


@contextmanager
def _generation_config(model: Any, **settings: Any) -> Iterator[None]:
    """Replace the model's saved defaults, which `generate` would mix into anything it is passed."""
    saved, model.generation_config = model.generation_config, GenerationConfig(**settings)
    try:
        yield
    finally:
        model.generation_config = saved
