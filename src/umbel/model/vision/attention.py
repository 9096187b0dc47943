"""Attention both ways within an image, on top of any causal backend."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from umbel.model.attention.interface import AttentionBackend, UnsupportedModel
from umbel.model.attention.spec import AttentionSpec
from umbel.system.transfers import upload


class Block(NamedTuple):
    seen: np.ndarray  # where in the row its sequence's tokens lie, up to the image's last
    tokens: int  # how many of them, at the end, are the image's


class BothWays:
    """The images' tokens attend again with a mask of their own, in place of `causal`'s result."""

    def __init__(self, causal: AttentionBackend, blocks: Sequence[Block]) -> None:
        self._causal, self._blocks = causal, blocks

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if spec.soft_cap or spec.sinks is not None or spec.position_scaling:
            raise UnsupportedModel("its attention within an image is more than a softmax")
        places, outputs = [], []
        for seen, tokens in self._blocks:
            indices, mask = upload(seen, query.device), None
            places.append(indices[-tokens:])
            if spec.reach.tokens:
                positions = torch.arange(len(seen), device=query.device)
                mask = spec.reach.earliest(positions[-tokens:, None]) <= positions
            queries = query.index_select(2, places[-1])
            keys, values = key.index_select(2, indices), value.index_select(2, indices)
            outputs.append(sdpa(queries, keys, values, mask, scale=spec.scale, enable_gqa=True))
        found = self._causal.attend(query, key, value, spec)
        return found.index_copy(2, torch.cat(places), torch.cat(outputs, 2))
