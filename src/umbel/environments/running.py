"""Run the user's code for one episode: within a time limit, and never holding the process up."""

import ctypes
import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from umbel.rewards.calling import EventLoop
from umbel.rewards.loading import is_async
from umbel.system.signals import Terminated
from umbel.system.threads import in_background
from umbel.system.worker import only_this_process_returns

T = TypeVar("T")
_Outcome = tuple[Any, BaseException | None]  # what a call returned, or what it raised
_LOOP_GRACE_SECONDS = 2.0


class Raised(Exception):
    def __init__(self, error: BaseException) -> None:
        self.error = error


class TimedOut(Exception):
    """The argument is the limit, in seconds."""


class Abandoned(Exception):
    """The episode was closed meanwhile, and nobody waits for it."""


class _Stopped(BaseException):
    """Raised in a thread whose call has been given up."""


class DaemonExecutor(ThreadPoolExecutor):
    """For `asyncio.to_thread`, which takes no other kind of executor."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return in_background(partial(fn, *args, **kwargs))


class Runner:
    """Async functions run on the run's event loop. Plain ones all run on one thread of this
    episode's own, as a database connection demands, or without `threads` on the caller's."""

    def __init__(
        self, loop: EventLoop, seconds: float | None, threads: bool, warn: Callable[[str], None]
    ) -> None:
        self._loop, self._seconds, self._threads, self._warn = loop, seconds, threads, warn
        self._thread: _Thread | None = None
        self._lock, self._over = threading.Lock(), Future[Any]()

    def start(self, call: Callable[[], Any], limited: bool = True) -> Callable[[], Any]:
        """Returns a function that waits for the result, or raises `Raised` or `TimedOut`."""
        return self._start(call, self._seconds if limited else None, self._over)

    def run(self, call: Callable[[], Any]) -> Any:
        return self.start(call)()

    def release(self) -> None:
        """End the thread, and stop what it is running. The next plain call gets a new one."""
        with self._lock:
            thread, self._thread = self._thread, None
        if thread:
            thread.end()

    def abandon(self, stop: bool) -> None:
        """Give up the calls that are under way, and refuse any but `run_last`. Without `stop`,
        that one waits for a plain call to end."""
        with self._lock:
            self._over.set_result(None)
        if stop and (thread := self._thread) and thread.is_busy:
            self.release()

    def run_last(self, call: Callable[[], Any]) -> None:
        self._start(call, self._seconds, Future())()

    def _start(
        self, call: Callable[[], Any], seconds: float | None, over: Future[Any]
    ) -> Callable[[], Any]:
        deadline = seconds and time.monotonic() + seconds
        on_loop, future = is_async(call), None
        with self._lock:
            if over.done():
                raise Abandoned
            if on_loop:
                future = self._loop.submit(_awaited(call))
            elif self._threads:
                self._thread = self._thread or _Thread()
                future = self._thread.submit(call)
        started = future or in_background(partial(_called, call), inline=True)

        def result() -> Any:
            value = self._result(started, on_loop, deadline, over)
            if inspect.isawaitable(value):  # as from a decorated or a lambda's coroutine
                return self._result(
                    self._loop.submit(_awaited(lambda: value)), True, deadline, over
                )
            return value

        return result

    def _result(
        self, future: Future[_Outcome], on_loop: bool, deadline: float | None, over: Future[Any]
    ) -> Any:
        wait([future, over], deadline and max(0, deadline - time.monotonic()), FIRST_COMPLETED)
        if future.done() and not future.cancelled():
            value, error = future.result()
            if isinstance(error, KeyboardInterrupt | Terminated):
                raise error
            if error is not None:
                raise Raised(error)
            return value
        if on_loop:
            future.cancel()
        if over.done():
            raise Abandoned
        if not on_loop:
            self.release()
        elif self._loop.replace_if_stuck(_LOOP_GRACE_SECONDS):
            self._warn(
                "An async function is blocking the event loop, so other episodes' calls time out "
                "too. Have it await what it waits for, or make it a plain function."
            )
        raise TimedOut(self._seconds)


class _Thread:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[_Outcome], Callable[[], Any]] | None] = SimpleQueue()
        self._last: Future[_Outcome] | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def submit(self, call: Callable[[], Any]) -> Future[_Outcome]:
        self._last = future = Future[_Outcome]()
        self._jobs.put((future, call))
        return future

    def end(self) -> None:
        if self.is_busy:  # an endless loop would take the GIL from training for ever
            ident = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(_Stopped))
        self._jobs.put(None)

    def _serve(self) -> None:
        with suppress(_Stopped):
            for future, call in iter(self._jobs.get, None):
                try:
                    future.set_result(_called(call))
                except (KeyboardInterrupt, Terminated) as error:
                    future.set_result((None, error))


def _called(call: Callable[[], Any]) -> _Outcome:
    try:
        with only_this_process_returns():
            return call(), None
    except (KeyboardInterrupt, Terminated, _Stopped):
        raise
    except BaseException as error:
        return None, error


async def _awaited(call: Callable[[], Any]) -> _Outcome:
    try:
        with only_this_process_returns():
            return await call(), None
    except BaseException as error:  # a `SystemExit` would end the loop
        return None, error
