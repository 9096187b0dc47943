"""What an environment's class offers: `step`, or methods as tools, and a reward."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

from umbel.config.environment import EnvironmentConfig
from umbel.data.image_rows import with_pictures
from umbel.environments.functions import describe
from umbel.environments.running import Raised, Runner, TimedOut
from umbel.environments.tools import Tool
from umbel.errors import InputError, suggestion, user_traceback
from umbel.groups import Prompt, Row
from umbel.rewards.arguments import unwrapped
from umbel.system.importing import import_function

STEP_REWARD = "environment"
_IF_A_TOOL = " If it is a tool, list it in environment.tools."


class EnvironmentClass:
    def __init__(self, use: Any, key: str, config: EnvironmentConfig, runner: Runner) -> None:
        """A factory is called once with `runner`, to see what it makes."""
        self._key, self._is_trl = key, config.protocol == "trl"
        self._is_chosen = isinstance(config.use, dict)
        self.factory = partial(import_function(use, key), **config.options)
        self._require(self.factory, 0, "is called with environment.options alone", _IF_A_TOOL)
        target = unwrapped(self.factory)
        self.kind: type = target if inspect.isclass(target) else self._probe(runner)
        self.name = self.kind.__name__
        self.steps = not self._is_trl and self._method("step") is not None
        self.has_reward = self._method("get_reward") is not None
        reset, close = self._method("reset"), self._method("close")
        if reset is None and not self.steps:
            raise InputError(
                f"{key}: {self.name} has no method `reset`. Add one that takes **row, and returns "
                "text to add to the prompt, or None."
            )
        self._reset = inspect.signature(reset).parameters if reset else {}
        self.resets, self.closes = reset is not None, close is not None and _takes(close, 0)
        if self.steps:
            self._require(self._method("step"), 1, "gets the model's turn as its one argument")
        if self.has_reward:
            self._require(self._method("get_reward"), 0, "is called with no argument")
        self.tools = [] if self.steps else self._methods_as_tools()

    @property
    def rewards(self) -> list[str]:
        return [STEP_REWARD] * self.steps + [self.name] * self.has_reward

    @property
    def columns(self) -> list[str]:
        """The arguments that `reset` names."""
        named = (p for p in self._reset.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
        return [each.name for each in named]

    def check(self, row: Row, place: str) -> None:
        supplied = {"prompt"} if self._is_trl else {"prompt", "seed"}
        for name in self.columns:
            if (
                name not in {*row, *supplied}
                and self._reset[name].default is inspect.Parameter.empty
            ):
                raise InputError(
                    f"{place}: no column {name!r}, which {self.name}.reset needs (found "
                    f"{list(row)}). Add it, or rename the argument.{suggestion(name, row)}"
                )

    def reset_arguments(self, prompt: Prompt, seed: int) -> dict[str, Any]:
        """Copies, which `reset` may change."""
        takes_all = any(each.kind is each.VAR_KEYWORD for each in self._reset.values())
        supplied = {"prompt": with_pictures(prompt.given)} | (
            {} if self._is_trl else {"seed": seed}
        )
        row = {
            name: value
            for name, value in prompt.row.items()
            if name in self._reset
            or (takes_all and not (self._is_chosen and name == "environment"))
        }
        return copy.deepcopy({k: v for k, v in supplied.items() if k in self._reset} | row)

    def _method(self, name: str) -> Callable[..., Any] | None:
        """As an instance would have it, for its signature."""
        found = getattr(self.kind, name, None)
        if inspect.isfunction(inspect.getattr_static(self.kind, name, None)):
            return MethodType(getattr(self.kind, name), self)
        return found if callable(found) else None

    def _methods_as_tools(self) -> list[Tool]:
        ours = {"reset", "get_reward"}
        if self.closes and not (self._is_trl and inspect.getdoc(self._method("close"))):
            ours.add("close")
        place = f"{self._key}: a method of {self.name} is a tool unless its name begins with _"
        return [
            Tool(describe(method, place), None, method=name)
            for name, _ in inspect.getmembers(self.kind, inspect.isfunction)
            if name not in ours and not name.startswith("_") and (method := self._method(name))
        ]

    def _probe(self, runner: Runner) -> type:
        try:
            made = runner.run(self.factory)
            if callable(close := getattr(made, "close", None)) and _takes(close, 0):
                with suppress(Raised, TimedOut):  # it may expect a `reset` first
                    runner.run(close)
            return type(made)
        except Raised as raised:
            raise InputError(
                f"{self._key}: making an environment failed. Fix the error below.\n"
                + user_traceback(raised.error)
            ) from None
        except TimedOut as late:
            raise InputError(
                f"{self._key}: making an environment took over {late.args[0]:g} s. Raise "
                "environment.timeout_seconds."
            ) from None
        finally:
            runner.release()

    def _require(self, function: Any, count: int, how: str, more: str = "") -> None:
        if not _takes(function, count):
            inner = unwrapped(function)
            name = getattr(inner, "__qualname__", type(inner).__name__)
            raise InputError(
                f"{self._key}: {name} {how}, but it takes {inspect.signature(inner)}. Make them "
                f"agree.{more}"
            )


def _takes(function: Any, count: int) -> bool:
    """Whether it can be called with that many arguments."""
    try:
        signature = inspect.signature(unwrapped(function))
    except ValueError:  # it is written in C
        return True
    args, keywords = (function.args, function.keywords) if type(function) is partial else ((), {})
    with suppress(TypeError):
        return bool(signature.bind(*args, *[None] * count, **keywords))
    return False
