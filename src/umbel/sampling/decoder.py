"""The decode step: a forward pass and the choice of a token, on tensors that stay in place.

Nothing in a step depends on a value that Python holds, and nothing waits for the device. So the
step that a CUDA graph has captured serves at any lengths, until a shape changes.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from umbel.config.schema import SamplingConfig
from umbel.data.image_processor import image_token_id
from umbel.model.policy import Policy
from umbel.sampling.cuda_graphs import step_and_capture
from umbel.sampling.kv_cache import DecodeAttention, KVCache
from umbel.sampling.recurrent_states import RecurrentStates
from umbel.sampling.sampler import choose_tokens
from umbel.sampling.sequences import Rows, SequenceState, choice_inputs
from umbel.sampling.shapes import DecodeShapes


class Decoder:
    """For one round of sampling, within which nothing changes the model."""

    def __init__(
        self,
        policy: Policy,
        cache: KVCache,
        states: RecurrentStates,
        settings: SamplingConfig,
        shapes: DecodeShapes,
        eager: bool,
    ) -> None:
        self._policy, self._cache, self._settings, self._shapes = policy, cache, settings, shapes
        self._attention = DecodeAttention(cache, policy.plan)
        self._captures = policy.plan.cuda_graphs and not eager
        self._states, self._banned_id = states, image_token_id(policy.model.config)
        self._replay: Callable[[], None] | None = None
        self._tables: dict[str, Tensor] = {}

    def decode(self, rows: Rows, tokens: int) -> tuple[list[SequenceState], Tensor]:
        """A multi-step decode of that many steps, with one look at the device. The cache must hold
        the sequences. Returns them, and each token's id, log-prob and entropy: [sequences, tokens,
        3]. Only a single step of unpadded rows can have several sequences in a row: they share its
        logits, and each draws its own token."""
        firsts, steps = list(rows), self._shapes.decode_steps
        others = {other: n for n, row in enumerate(rows.values()) for other in row[1:]}
        padded = firsts + firsts[:1] * (self._shapes.padded(len(firsts)) - len(firsts))
        self._states.seat(padded, others)
        drawing = [*padded, *others]
        tables = self._cache.tables(firsts) | choice_inputs(drawing, steps, self._settings)
        if others:
            tables["rows"] = np.array([*range(len(padded)), *others.values()], np.int64)
        tables["token_ids"] = np.array([sequence.last_id for sequence in padded], np.int64)
        tables["positions"] = np.array([sequence.held for sequence in padded], np.int64)
        if self._policy.tower:
            tables["shifts"] = np.array([sequence.shift for sequence in padded], np.int64)
        tables["step"] = np.zeros(1, np.int64)
        tables["chosen"] = np.zeros((steps, len(drawing), 3), np.float32)  # ids are exact to 2**24
        self._upload(tables)
        for _ in range(tokens):
            if self._replay:
                self._replay()
            elif self._captures:
                self._replay = step_and_capture(self._step, self._policy.model.device)
            else:
                self._step()
        self._cache.copy([(firsts[row], other, 1) for other, row in others.items()])
        sequences = [*firsts, *others]
        return sequences, self._tables["chosen"].cpu()[:tokens, : len(sequences)].transpose(0, 1)

    def _upload(self, arrays: Mapping[str, np.ndarray]) -> None:
        shapes = {name: array.shape for name, array in arrays.items()}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if shapes == {name: table.shape for name, table in self._tables.items()}:
            for name, tensor in tensors.items():
                self._tables[name].copy_(tensor)
        else:
            self._replay, device = None, self._policy.model.device
            self._tables = {name: tensor.to(device) for name, tensor in tensors.items()}

    def _step(self) -> None:
        tables = self._tables
        step, seen_ids = tables["step"], tables.get("seen_ids")
        positions = tables["positions"] + step
        positions = positions + tables["shifts"] if "shifts" in tables else positions
        inputs = {"input_ids": tables["token_ids"][:, None], "position_ids": positions[:, None]}
        self._attention.begin(tables, step)
        with self._policy.mixers.following(self._states.decoding()):
            logits = self._policy.logits(inputs, self._attention)[:, 0]
        logits = logits.index_select(0, tables["rows"]) if "rows" in tables else logits
        uniforms, library = tables["uniforms"][step][0], self._policy.plan.library(logits)
        token_ids, *more = choose_tokens(
            logits, uniforms, seen_ids, self._settings, library, self._banned_id
        )
        tables["chosen"][step] = torch.stack([token_ids.float(), *more], 1)[None]
        if seen_ids is not None:
            seen_ids[:, step] = token_ids[:, None]
        tables["token_ids"].copy_(token_ids[: len(positions)])
        step += 1
