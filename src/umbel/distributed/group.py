"""A world of several processes, which a launcher has started.

Every process runs the same loop on the same batch, and does its share of each heavy part. They
meet in `together`, which is also where errors and signals pass from one to all.
"""

import atexit
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed

from umbel.config import Config
from umbel.distributed.heartbeat import watched
from umbel.distributed.launch import launched_processes
from umbel.distributed.world import Answer, Item, Result, World
from umbel.errors import InputError, TrainingError
from umbel.model.hardware import choose_device
from umbel.system.signals import Postponed, Terminated

# A reward may take any time. It is the pulse that tells a dead process from a busy one.
_FOREVER = timedelta(days=30)
_TRAVELS = InputError, TrainingError, KeyboardInterrupt, Terminated


def join_world(config: Config, warn: Callable[[str], None]) -> World:
    launched = distributed.is_available() and distributed.is_initialized()
    size = distributed.get_world_size() if launched else launched_processes()
    if size == 1:
        return World(warn)
    needed = "RANK", "MASTER_ADDR", "MASTER_PORT"
    if not launched and (missing := [name for name in needed if name not in os.environ]):
        raise InputError(
            f"WORLD_SIZE is {size}, but {missing[0]} is not set. Start umbel with torchrun or "
            "accelerate launch, or unset WORLD_SIZE."
        )
    return ProcessGroup(config, warn)


class ProcessGroup(World):
    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        super().__init__(warn)
        device = _own_device(config.device, int(os.environ.get("LOCAL_RANK", 0)))
        self.device, self._objects = str(device), _connect(device)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self._timeout_seconds = config.distributed.timeout_seconds
        self._signals, self._mid_step = Postponed(), False
        self._shared_error: BaseException | None = None
        self._unsaid: list[str] = []
        self._said: set[str] = set()

    def warn(self, text: str) -> None:
        """There is one console. What several processes have to say alike is said once."""
        if not self.is_main:
            self._unsaid.append(text)
        elif text not in self._said:
            self._said = {text} if len(self._said) > 1000 else self._said | {text}
            self._warn(text)

    def together(self, work: Callable[[], Result]) -> list[Result]:
        return self._exchange(work, interruptible=not self._mid_step)

    def on_main(self, work: Callable[[], Result]) -> Result:
        only_main: Any = work if self.is_main else lambda: None
        return self._exchange(only_main, interruptible=False)[0]

    def from_main(self, items: Iterable[Item]) -> Iterator[Item]:
        source = iter(items if self.is_main else ())
        while (item := self._broadcast(next(source, None))) is not None:
            yield item

    def led_by_main(
        self, work: Callable[[Callable[[Item], Answer]], Result], serve: Callable[[Item], Answer]
    ) -> Result:
        def lead() -> Result:
            try:
                return work(lambda request: serve(self._broadcast(request)))
            finally:
                if self.in_step:
                    self._broadcast(None)

        while not self.is_main and (request := self._broadcast(None)) is not None:
            with suppress(TrainingError):  # rank 0 passes it on
                serve(request)
        return self.on_main(lead)

    @contextmanager
    def attending(self) -> Iterator[None]:
        with self._signals.active():
            # They meet before and after, so that one that is not there yet is not taken for dead.
            self.on_main(lambda: None)
            with watched(self, self._timeout_seconds):
                yield
                self.on_main(lambda: None)

    @contextmanager
    def whole_step(self) -> Iterator[None]:
        self._mid_step = True
        try:
            yield
        finally:
            self._mid_step = False

    def note_failure(self, error: BaseException) -> None:
        self.in_step = self.in_step and error is self._shared_error
        self._mid_step = True  # what follows is saving

    def _broadcast(self, item: Any) -> Any:
        with self._reaching():
            distributed.broadcast_object_list(box := [item], 0, self._objects)
        return box[0]

    def _exchange(self, work: Callable[[], Result], interruptible: bool) -> list[Result]:
        if not self.in_step:
            return [work()]
        result, failure = None, None
        try:
            with self._signals.let_in() if interruptible else nullcontext():
                result = work()
        except BaseException as error:
            failure = error
        outcomes: list[Any] = [None] * self.size
        unsaid, self._unsaid = self._unsaid, []
        with self._reaching():
            mine = result, self._portable(failure), unsaid
            distributed.all_gather_object(outcomes, mine, self._objects)
        for text in (text for _, _, texts in outcomes for text in texts if self.is_main):
            self.warn(text)
        if failure := failure or next((error for _, error, _ in outcomes if error), None):
            self._shared_error = failure
            raise failure
        return [result for result, _, _ in outcomes]

    def _portable(self, error: BaseException | None) -> BaseException | None:
        if error is None or isinstance(error, _TRAVELS):
            return error
        return TrainingError(
            f"Process {self.rank} failed:\n{''.join(traceback.format_exception(error))}"
        )

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.in_step = False
            raise TrainingError(
                f"Process {self.rank} has lost another process: {str(error).splitlines()[0]}\n"
                "Look at that one's output, then run the same command with --resume."
            ) from None


def _own_device(name: str, local_rank: int) -> torch.device:
    device = choose_device(name.removesuffix(":0"))
    if device.index is not None or device.type == "mps":
        raise InputError(
            f"device: several processes cannot share {device}. Leave it at auto on a machine with "
            'several GPUs, and choose them with CUDA_VISIBLE_DEVICES; or set it to "cpu".'
        )
    if device.type == "cpu":
        return device
    if local_rank >= (count := torch.accelerator.device_count()):
        raise InputError(f"There are more processes than the {count} GPUs. Lower --nproc-per-node.")
    torch.accelerator.set_device_index(local_rank)
    return torch.device(device.type, local_rank)


@cache
def _connect(device: torch.device) -> Any:
    """Tensors go through the default group. Returns one on gloo, for Python objects."""
    if not distributed.is_initialized():
        backend = distributed.get_default_backend_for_device(device)
        distributed.init_process_group(backend, timeout=_FOREVER)
        atexit.register(_disconnect, device)
    return distributed.new_group(backend="gloo", timeout=_FOREVER)


def _disconnect(device: torch.device) -> None:
    if distributed.is_initialized():
        if device.type == "cuda":  # after a failure, NCCL's orderly way out may never return
            distributed.distributed_c10d._abort_process_group()
        else:
            distributed.destroy_process_group()
