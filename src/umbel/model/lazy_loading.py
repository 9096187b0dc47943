"""Have transformers load a model whose matrices stay in their files until they are used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from transformers import modeling_utils

from umbel.model.lazy import LazyTensor, lazy_file, values_of
from umbel.model.towers import tower_parameters


@contextmanager
def files_left_unread() -> Iterator[None]:
    """Within this `from_pretrained` renames, casts and fuses lazy tensors. Weights in any format
    but safetensors are read whole."""
    with patch.object(modeling_utils, "safe_open", _LazyFile, create=True):
        yield


def read_all_but_matrices(model: Any) -> None:
    """Vectors are small, and kernels take their addresses. A tower is never sharded by itself."""
    towers, read = set(tower_parameters(model).values()), dict[Tensor, Tensor]()
    for module in model.modules():
        held = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
        for name, each in held:
            is_parameter = isinstance(each, nn.Parameter)
            is_matrix = is_parameter and each.ndim > 1 and each not in towers
            if isinstance(each, LazyTensor) and not is_matrix:
                values = values_of(each).clone()
                values = nn.Parameter(values, each.requires_grad) if is_parameter else values
                setattr(module, name, read.setdefault(each, values))


class _LazyFile:
    """As much of `safe_open` as transformers uses."""

    def __init__(self, path: str, *_: Any, **__: Any) -> None:
        tensors = lazy_file(path)
        self.keys, self.get_slice = tensors.keys, tensors.__getitem__

    def __exit__(self, *_: object) -> None: ...
