"""Work on a thread that does not keep the process alive."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T], inline: bool = False) -> Future[T]:
    """On a daemon thread: an executor's threads are joined at exit, hung or not."""
    future = Future[T]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    if inline:
        future.set_result(work())
    else:
        threading.Thread(target=run, daemon=True).start()
    return future
