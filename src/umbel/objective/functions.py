"""The protocol of an advantage or a loss: a function that gets, by name, what it asks for."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from umbel.errors import InputError, suggestion, user_traceback


@contextmanager
def failures_explained(label: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"{label} raised an error. Fix it.\n{user_traceback(error)}") from None


class Function:
    def __init__(
        self,
        function: Callable[..., Any],
        key: str,
        offered: Collection[str],
        options: Mapping[str, Any],
    ) -> None:
        """It may name any of `offered` and of `options`. With `**kwargs` it gets only `options`
        besides, since some of what is offered costs a pass of the model."""
        self._function, self.key = function, key
        self.label = f"{key}: {getattr(function, '__name__', type(function).__name__)}"
        try:
            parameters = inspect.signature(getattr(function, "forward", function)).parameters
        except (TypeError, ValueError):
            raise InputError(f"{self.label} has no signature. Wrap it in a `def`.") from None
        named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        self.options = {k: v for k, v in options.items() if takes_any or k in parameters}
        self.names = [p.name for p in named if p.name in offered]
        for each in named:
            is_given = each.name in offered or each.name in options
            if not is_given and each.default is each.empty:
                raise InputError(
                    f"{self.label} asks for {each.name!r}, which umbel does not have. Choose from "
                    f"{', '.join(offered)}, or give it in objective.options."
                    + suggestion(each.name, offered)
                )
            if is_given and each.kind == each.POSITIONAL_ONLY:
                raise InputError(f"{self.label} gets {each.name!r} by name. Remove the `/`.")
        for name in options.keys() & set(offered):
            raise InputError(f"objective.options.{name}: umbel gives that name. Choose another.")

    def __call__(self, value_of: Callable[[str], Any]) -> Any:
        return self._function(**{name: value_of(name) for name in self.names}, **self.options)
