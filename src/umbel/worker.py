"""A process that runs one function for us, and can be killed with all that it has started."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import cloudpickle
import psutil

from umbel.errors import InputError, user_traceback

# A fresh interpreter: a fork would inherit torch's threads and locks, and multiprocessing's spawn
# would run the user's script again.
_BOOT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from umbel.worker import serve; serve(int(sys.argv[1]))"
)


class WorkerDied(Exception):
    """The process ended in the middle of a call."""


class Worker:
    """Calls the function that `build()` returns. The process starts anew whenever it must."""

    def __init__(self, build: Callable[[], Callable[..., Any]]) -> None:
        self._build = cloudpickle.dumps(build)
        self._process: subprocess.Popen[bytes] | None = None
        self._kill: Callable[[], Any] = lambda: None

    def start(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self.stop()
        watched, held = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, str(watched)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[watched] if os.name == "posix" else [],
            start_new_session=True,
        )
        os.close(watched)
        self._kill = weakref.finalize(self, _kill, self._process, held)
        self._exchange(pickle.dumps(sys.path) + pickle.dumps(self._build), None)

    def call(self, arguments: tuple[Any, ...], timeout_seconds: float | None) -> Any:
        """The function's result. Raises `TimeoutError` or `WorkerDied`. Starting is not timed."""
        self.start()
        return self._exchange(cloudpickle.dumps(arguments), timeout_seconds)

    def stop(self) -> None:
        self._kill()
        self._process = None

    def _exchange(self, message: bytes, timeout_seconds: float | None) -> Any:
        process, kill, expired = self._process, self._kill, threading.Event()
        assert process and process.stdin and process.stdout

        def expire() -> None:
            expired.set()
            kill()

        timer = threading.Timer(timeout_seconds or 0, expire)
        if timeout_seconds:
            timer.start()
        try:
            process.stdin.write(message)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.stop()
            if expired.is_set():
                raise TimeoutError from None
            raise WorkerDied(f"its process died with exit code {process.wait()}") from None
        except BaseException:  # Ctrl-C: the answer that is still to come would meet the next call
            self.stop()
            raise
        finally:
            timer.cancel()
            if timeout_seconds:
                timer.join()
        if isinstance(result, InputError):
            raise result
        return result


def _kill(process: "subprocess.Popen[bytes]", held: int) -> None:
    family = []
    with suppress(psutil.Error):  # by descent as well as by group: a child may have left the group
        family = psutil.Process(process.pid).children(recursive=True)
    if os.name == "posix":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    process.wait()
    os.close(held)
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):
            pipe.close()


def serve(watched: int) -> None:
    """The worker's side: answer calls from standard input until it closes."""
    if os.name == "posix":
        _die_with_parent(watched)
    pickled_build = pickle.load(sys.stdin.buffer)
    # The pipes move aside, so that the function's own input and output cannot disturb them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    function = _attempt(lambda: pickle.loads(pickled_build)(), ())
    _reply(replies, function if isinstance(function, InputError) else None)
    with suppress(EOFError):
        while True:
            _reply(replies, _attempt(function, pickle.load(requests)))


def _attempt(function: Any, arguments: tuple[Any, ...]) -> Any:
    try:
        return function(*arguments)
    except InputError as error:
        return error
    except Exception as error:
        return InputError(f"A worker process failed. Fix this error.\n{user_traceback(error)}")


def _reply(replies: IO[bytes], result: Any) -> None:
    sys.stdout.flush()
    replies.write(cloudpickle.dumps(result))
    replies.flush()


def _die_with_parent(watched: int) -> None:
    """A process keeps the watch, as a thread would wait for a hung function's hold on the GIL."""
    if os.fork() == 0:
        os.close(0)
        os.close(1)
        os.read(watched, 1)  # returns when the parent is gone, however it went
        os.killpg(0, signal.SIGKILL)
    os.close(watched)
