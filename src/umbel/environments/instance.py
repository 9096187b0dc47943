"""One episode's tools and environment, from `reset` to `close`. It knows nothing of tokens."""

import copy
import inspect
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from umbel.data.calls import Call
from umbel.data.conversations import all_text, content_text, is_image_block
from umbel.environments.classes import STEP_REWARD
from umbel.environments.loading import Setup
from umbel.environments.running import Raised, TimedOut
from umbel.environments.tools import Tool, ToolError, ToolUnavailable
from umbel.errors import InputError, brief, user_traceback
from umbel.groups import Prompt
from umbel.images import Image
from umbel.rewards.loading import is_async
from umbel.sandbox import ProgramFailed, SandboxError


class EnvironmentFailure(Exception):
    """Not the model's doing, so it says nothing of the episode."""

    def __init__(self, what: str, detail: str, kind: str = "") -> None:
        super().__init__(f"{what} {detail}")
        self.kind = f"{what} {kind}"  # the same for failures that are said only once


@dataclass(frozen=True)
class Result:
    name: str
    text: str
    failed: bool = False


class Instance:
    def __init__(self, setup: Setup) -> None:
        self.setup, self._kind, self._config = setup, setup.kind, setup.environment.config
        self.object: Any = None  # the user's
        self._runner, self._closing = setup.environment.runner(), threading.Lock()
        self._step_rewards: list[float] = []
        self._model_closed_it = False
        self._images: list[Image] = []  # held, so that their marks stand for them

    def is_inline(self, work: str | Sequence[Call]) -> bool:
        """Whether some calls, or the method of that name, must run on the main thread."""
        if self._config.threads:
            return False
        if isinstance(work, str):
            return not is_async(getattr(self.object, work, None))
        return not all(map(is_async, map(self._function, work)))

    def reset(self, prompt: Prompt, seed: int) -> str:
        """Make the environment. Returns what it adds to the prompt."""
        if not (kind := self._kind):
            return ""

        def make() -> Any:  # it is kept here, or an interrupt could leave it unclosed
            made = kind.factory()
            self.object = None if inspect.isawaitable(made) else made
            return made

        with self._own(f"making {kind.name}"):
            self.object = self._runner.run(make)
        if not kind.resets:
            return ""
        returned = self._method("reset", **kind.reset_arguments(prompt, seed))
        with suppress(_NotText):
            returned = self._with_marks(returned)
        if (text := "" if returned is None else content_text(returned)) is None:
            detail = f"returned {brief(returned)}. Return text to add to the prompt, or None."
            raise EnvironmentFailure(f"{kind.name}.reset", detail)
        if not text and not all_text(prompt.with_system).strip():
            self.setup.environment.warn_once(
                f"{kind.name}.reset returned no text and {prompt.place} has no prompt, so the "
                "model is asked nothing. Return the task's text, or set data.prompt.",
                "no prompt",
            )
        return _encodable(text)

    def step(self, text: str) -> tuple[str, bool]:
        """The observation, and whether the episode is done."""
        assert self._kind is not None
        returned, what = self._method("step", text), f"{self._kind.name}.step"
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            detail = f"returned {brief(returned)}. Return (observation, reward, done)."
            raise EnvironmentFailure(what, detail)
        observation, reward, done = returned
        if isinstance(done, str) or (isinstance(reward, bool) and _is_a_score(done)):
            detail = f"returned {brief(returned)}. Keep the order (observation, reward, done)."
            raise EnvironmentFailure(what, detail, "order")
        self._step_rewards.append(_number(reward, what) or 0.0)
        with self._own(what):
            if _attempt(bool, done):
                return "", True
            return "" if observation is None else _attempt(self._as_text, observation), False

    def call(self, calls: Sequence[Call]) -> list[Result]:
        """Results in the calls' order, up to that of a final tool. Plain tools run one after
        another, as one may need what the last did, and async ones in a row run together."""
        results: list[Result] = []
        waiting: list[Callable[[], Result]] = []
        for call in calls:
            function = self._function(call)
            alone = not is_async(function) or call.name in self._config.final_tools
            while alone and waiting:
                results.append(waiting.pop(0)())
            waiting.append(self._start(call, function))
            if alone:
                results.append(waiting.pop()())
                if self.is_final(results[-1]):
                    break
        results += [result() for result in waiting]
        if not self._kind:
            self._runner.release()  # a large evaluation would hold thousands of idle threads
        return results

    def is_final(self, result: Result) -> bool:
        return result.name in self._config.final_tools and not result.failed

    def rewards(self) -> dict[str, float | None]:
        found: dict[str, float | None] = {}
        if (kind := self._kind) and kind.steps:
            found[STEP_REWARD] = math.fsum(self._step_rewards)
        if kind and kind.has_reward:
            found[kind.name] = _number(self._method("get_reward"), f"{kind.name}.get_reward")
        return found

    def close(self) -> None:
        """Only the first call does anything. It gives up what is still running."""
        if not self._closing.acquire(blocking=False):
            return
        kind = self._kind
        # A constructor is left to finish, as only its object can free what it has opened.
        self._runner.abandon(stop=self.object is not None or not (kind and kind.closes))
        try:
            if kind and kind.closes and not self._model_closed_it:
                with self._own(f"{kind.name}.close"):
                    self._runner.run_last(lambda: self.object is None or self.object.close())
        except EnvironmentFailure as failure:
            self.setup.environment.warn_once(
                f"{failure}\nIts episode keeps its score.", failure.kind
            )
        finally:
            self._runner.release()

    def _function(self, call: Call) -> Callable[..., Any] | None:
        if call.error or not (tool := self.setup.tools.get(call.name)):
            return None
        return getattr(self.object, tool.method, None) if tool.method else tool.call

    def _start(self, call: Call, function: Callable[..., Any] | None) -> Callable[[], Result]:
        if function is None:
            return partial(_failed, call.name, call.error or f"Tool {call.name} not found.")
        tool = self.setup.tools[call.name]
        self._model_closed_it |= tool.method == "close" and not call.arguments
        arguments = copy.deepcopy(call.arguments)  # the transcript has them too
        wait = self._runner.start(partial(function, **arguments), not tool.limits_itself)
        return partial(self._result, tool, wait)

    def _as_text(self, value: Any) -> str:
        return _as_text(self._with_marks(value))

    def _with_marks(self, value: Any) -> Any:
        """`value` with a block of text in the place of each image, if the model reads images."""
        images = self.setup.environment.shared.images
        blocks = [{"type": "image", "image": value}] if hasattr(value, "getpixel") else value
        if not images.processor or not isinstance(blocks, list):
            return value

        def marked(block: Any) -> dict[str, str]:
            try:
                self._images.append(image := images.read(block, "the result"))
            except InputError as error:
                raise _NotText(str(error)) from None
            return {"type": "text", "text": image.mark}

        return [marked(each) if is_image_block(each) else each for each in blocks]

    def _result(self, tool: Tool, wait: Callable[[], Any]) -> Result:
        environment = self.setup.environment
        try:
            return Result(tool.name, _attempt(self._as_text, wait()))
        except TimedOut as late:
            environment.warn_once(
                f"The tool {tool.name} ran past {environment.key}.timeout_seconds = "
                f"{late.args[0]:g}. The model is told so, and it counts in tool_failures."
            )
            return _failed(tool.name, f"The call timed out after {late.args[0]:g} seconds.")
        except Raised as raised:
            error = raised.error
        if isinstance(error, SandboxError):
            raise EnvironmentFailure("the sandbox", f"failed: {error}")
        if isinstance(error, ToolUnavailable):
            raise EnvironmentFailure(f"the tool {tool.name}", f"failed: {error}")
        if isinstance(error, _NotText):
            environment.warn_once(f"The tool {tool.name} fails, as {error}")
        if isinstance(error, ToolError | ProgramFailed):
            return Result(tool.name, _encodable(str(error)), failed=True)
        return _failed(tool.name, str(error) or type(error).__name__)

    def _method(self, name: str, /, *args: Any, **keywords: Any) -> Any:
        assert self._kind is not None
        with self._own(f"{self._kind.name}.{name}"):
            method = _attempt(getattr, self.object, name)
            return self._runner.run(partial(method, *args, **keywords))

    @contextmanager
    def _own(self, what: str) -> Iterator[None]:
        try:
            yield
        except Raised as raised:
            detail = f"raised an error.\n{user_traceback(raised.error)}"
            raise EnvironmentFailure(what, detail, type(raised.error).__name__) from None
        except TimedOut as late:
            detail = f"ran past {self.setup.environment.key}.timeout_seconds = {late.args[0]:g}."
            raise EnvironmentFailure(what, detail, "late") from None


class _NotText(Exception):
    pass


def _attempt(function: Callable[..., Any], *args: Any) -> Any:
    """Even `str` and `bool` run the user's code."""
    try:
        return function(*args)
    except Exception as error:
        raise Raised(error) from None


def _failed(name: str, message: str) -> Result:
    """In TRL's words, so that a model meets the same errors in both."""
    return Result(name, _encodable(str({"error": message})), failed=True)


def _as_text(value: Any) -> str:
    """`str(value)`, or the text of a list of content blocks."""
    blocks = value if isinstance(value, list) else []
    kinds = [str(each.get("type")) if isinstance(each, Mapping) else "" for each in blocks]
    media = {"image", "image_url", "audio", "video"}
    if not kinds or not set(kinds) <= {"text", *media}:
        return _encodable(str(value))
    if media.intersection(kinds):
        raise _NotText("the result holds an image or sound, but the model reads only text.")
    text = content_text(blocks)
    return _encodable(str(value) if text is None else text)


def _encodable(text: str) -> str:
    """Half a character, as in an undecodable file name, is written as its escape."""
    return text.encode(errors="backslashreplace").decode()


def _is_a_score(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _number(value: Any, what: str) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    raise EnvironmentFailure(
        what, f"gave the reward {brief(value)}. Give a finite number.", "reward"
    )
