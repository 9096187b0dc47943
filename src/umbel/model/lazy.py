"""Tensors that are read whenever they are used, and take no memory in between.

Views, casts and concatenations of them are lazy too, and read only the rows that they need. Any
other operation reads its operands and gives an ordinary tensor. One that is written to is kept in
memory from then on. An ordinary tensor is the reference implementation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Rows = slice | EllipsisType  # of the first dimension
Reader = Callable[[Rows], Tensor]

_aten = torch.ops.aten
_ALIASES = _aten.detach, _aten.alias
_COPIES = _aten._to_copy, _aten.clone
_JOINS = _aten.cat, _aten.stack
_FACTORIES = _aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_full


@dataclass
class _Storage:
    """What a tensor shares with its views."""

    read: Reader
    is_held: bool = False

    def hold(self) -> None:
        if not self.is_held:
            self.read, self.is_held = self.read(...).clone().__getitem__, True


class LazyTensor(Tensor):
    _storage: _Storage
    _view: Callable[[Reader], Reader]

    def __new__(
        cls, like: Tensor, storage: _Storage, view: Callable[[Reader], Reader] = lambda read: read
    ) -> "LazyTensor":
        made = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
        )
        made._storage, made._view = storage, view
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, kind, (first, *rest) = kwargs or {}, func.overloadpacket, args
        if func.is_view or kind is _aten._unsafe_view:
            return _viewed(func, first, rest, kwargs)
        if kind is _aten.set_ and rest[0] is first:  # as a parametrization does to its original
            return first
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} would reshape a lazy tensor in place")
        if kind in _FACTORIES:
            return func(torch.empty(0, dtype=first.dtype), *rest, **kwargs)
        stays = torch.device(kwargs.get("device") or "cpu").type == "cpu"
        if kind in _COPIES and stays and _is_unread(first):
            read, like = first.reader(), func(_meta(first), **_without_device(kwargs))
            return lazy(like, lambda rows: func(read(rows), **kwargs))
        if kind in _JOINS and not kwargs and all(map(_is_unread, first)):
            return _joined(func, first, *rest)
        for each in tree_leaves(_written(func, args, kwargs)):
            if isinstance(each, LazyTensor):
                each._storage.hold()
        args, kwargs = tree_map_only(LazyTensor, values_of, (args, kwargs))
        return func(*args, **kwargs)

    def reader(self) -> Reader:
        return self._view(self._storage.read)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, LazyTensor):
            values = LazyTensor(values, _Storage(values.detach().__getitem__, is_held=True))
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self._storage, self._view = values._storage, values._view

    def __deepcopy__(self, memo: Any) -> Tensor:
        twin = self.detach().clone()
        return nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"


def lazy(like: Tensor, read: Reader) -> Tensor:
    """Of the shape and dtype of `like`, on the CPU."""
    return LazyTensor(like, _Storage(read))


def values_of(tensor: Tensor) -> Tensor:
    """An ordinary tensor, which is not to be written to."""
    return tensor.reader()(...) if isinstance(tensor, LazyTensor) else tensor


def lazy_file(path: Path | str) -> dict[str, Tensor]:
    """The tensors of a safetensors file. It is mapped for each use, and so its pages are let go."""

    def reader(key: str) -> Reader:
        def read(rows: Rows) -> Tensor:
            with safe_open(absolute, "pt") as file:
                return file.get_tensor(key)[rows]

        return read

    with safe_open(absolute := Path(path).absolute(), "pt") as file:
        keys = file.keys()
        return {key: lazy(file.get_tensor(key), reader(key)) for key in keys}


def _viewed(func: Any, of: LazyTensor, rest: list[Any], kwargs: dict[str, Any]) -> Any:
    kind, before = func.overloadpacket, of._view
    if kind in _ALIASES:
        return LazyTensor(of, of._storage, before)
    made, is_of_rows = func(_meta(of), *rest, **kwargs), rest[:1] in ([0], [-of.ndim])
    every = range(len(of)) if is_of_rows and kind in (_aten.slice, _aten.select) else range(0)

    def view(number: int | None) -> Callable[[Reader], Reader]:
        def part(read: Reader, rows: Rows) -> Tensor:
            if every and kind is _aten.slice:
                return read(_as_slice(_picked(every[slice(*_bounds(*rest[1:]))], rows)))
            if every:
                return read(slice(row := every[rest[1]], row + 1))[0][rows]
            whole = func(read(...), *rest, **kwargs)
            return (whole if number is None else whole[number])[rows]

        return lambda read: lambda rows: part(before(read), rows)

    if isinstance(made, Tensor):
        return LazyTensor(made, of._storage, view(None))
    return [LazyTensor(each, of._storage, view(number)) for number, each in enumerate(made)]


def _joined(func: Any, parts: Sequence[LazyTensor], dim: int = 0) -> Tensor:
    like, readers = func([*map(_meta, parts)], dim), [part.reader() for part in parts]
    is_stack = func.overloadpacket is _aten.stack
    starts = [0, *accumulate(1 if is_stack else len(part) for part in parts)]

    def read(rows: Rows) -> Tensor:
        if dim % like.ndim:
            return func([each(rows) for each in readers], dim)
        wanted = _picked(range(len(like)), rows)
        whole = torch.empty(
            len(wanted) and wanted[-1] + 1 - wanted[0], *like.shape[1:], dtype=like.dtype
        )
        for each, start, stop in zip(readers, starts, starts[1:], strict=False):
            low, high = max(start, wanted.start), min(stop, wanted.start + len(whole))
            if low < high:
                values = each(... if is_stack else slice(low - start, high - start))
                whole[low - wanted.start : high - wanted.start] = values
        return whole[:: wanted.step]

    return lazy(like, read)


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    arguments = func._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    return [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]


def _is_unread(tensor: Any) -> bool:
    return isinstance(tensor, LazyTensor) and not tensor._storage.is_held


def _meta(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


def _without_device(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "device"}


def _bounds(start: int | None = None, stop: int | None = None, step: int = 1) -> tuple[Any, ...]:
    return start, stop, step


def _picked(every: range, rows: Rows) -> range:
    return every if rows is ... else every[rows]


def _as_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop, rows.step)
