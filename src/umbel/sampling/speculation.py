"""Speculative decoding: one pass reads each row's last token and the guesses that follow it.

Each position's token is drawn with that position's own keyed number, and counts if the guesses
before it were drawn too. So a guess changes no sample, and `decoder.py` is the reference
implementation.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from umbel.config.schema import SamplingConfig
from umbel.data.image_processor import image_token_id
from umbel.model.policy import Policy
from umbel.model.trie import Ids, shared_length
from umbel.sampling.kv_cache import KVCache
from umbel.sampling.observations import continuing_pass
from umbel.sampling.sampler import choose_tokens
from umbel.sampling.sequences import Rows, SequenceState


def verify(
    policy: Policy,
    cache: KVCache,
    rows: Rows,
    guesses: Mapping[SequenceState, Ids],
    settings: SamplingConfig,
) -> dict[SequenceState, Tensor]:
    """For each sequence, the id, log-prob and entropy of its next one or more tokens: [tokens, 3].
    The cache must have room for the guesses."""
    read = {first: (first.last_id, *guesses.get(first, ())) for first in rows}
    logits = policy.logits(*continuing_pass(policy, cache, read))[0]
    guessed = {each: read[first][1:] for first, row in rows.items() for each in row}
    if len(guessed) > len(rows):
        own = zip(rows.values(), logits.split([*map(len, read.values())]), strict=True)
        logits = torch.cat([part for row, part in own for _ in row])
    uniforms = [each.uniforms[each.drawn :][: len(ids) + 1] for each, ids in guessed.items()]
    token_ids, *more = choose_tokens(
        logits,
        torch.from_numpy(np.concatenate(uniforms, dtype=np.float32)),
        _seen_ids(guessed) if "repetition_penalty" in settings.filters else None,
        settings,
        policy.plan.library(logits),
        image_token_id(policy.model.config),
    )
    drawn = torch.stack([token_ids.float(), *more], 1).split([*map(len, uniforms)])
    accepted = {
        each: chosen[: 1 + shared_length([ids, tuple(chosen[:, 0].long().tolist())])]
        for (each, ids), chosen in zip(guessed.items(), drawn, strict=True)
    }
    cache.copy([(row[0], each, len(accepted[each])) for row in rows.values() for each in row[1:]])
    return accepted


def _seen_ids(guessed: Mapping[SequenceState, Ids]) -> Tensor:
    seen = [
        (*each.prompt_ids, *each.ids, *ids[:count])
        for each, ids in guessed.items()
        for count in range(len(ids) + 1)
    ]
    longest = max(map(len, seen))
    return torch.tensor([ids + ids[:1] * (longest - len(ids)) for ids in seen])
