"""What goes into a checkpoint, when one is due, and how a run is put back from it.

Processes that see the run's folder write and read their own shards. Otherwise all goes through
rank 0, and tensors are stored whole.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from umbel.config import Config
from umbel.config.files import config_as_toml
from umbel.distributed.replicas import Replicas
from umbel.errors import InputError
from umbel.model.lazy import LazyTensor, values_of
from umbel.model.network import Network
from umbel.model.reference import Reference
from umbel.store.checkpoints import Checkpoint, Checkpoints, are_rivals
from umbel.store.folder import CONFIG, RunFolder
from umbel.system.signals import uninterrupted
from umbel.training.optimizer import Optimizer
from umbel.training.tensor_files import WRITES_SHARDS, read_tensors, write_shards, write_tensors

Tensors = Iterator[tuple[str, Tensor]]


class CheckpointManager:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        weights: Replicas,
        optimizer: Optimizer,
        reference: Reference | None,
        shares_folder: bool,
    ) -> None:
        self._shares_folder = shares_folder
        self._config, self._folder, self._weights = config, folder, weights
        self._world, self._optimizer, self._reference = weights.world, optimizer, reference
        self._checkpoints = Checkpoints(folder.path)
        self._saved: tuple[int, bool] | None = None
        self._saved_at = time.monotonic()

    def is_due(self, state: dict[str, Any]) -> bool:
        settings = self._config.checkpoint
        if settings.every and state["step"] % settings.every == 0:
            return True
        if 0 < 60 * settings.every_minutes <= time.monotonic() - self._saved_at:
            return True
        if state["merit"] is None:
            return False
        kept = (each.state for each in self._checkpoints.readable())
        return all(state["merit"] > each["merit"] for each in kept if are_rivals(each, state))

    def save(self, state: dict[str, Any]) -> Path | None:
        """`state` describes the weights as they are now. `None` if there was nothing to write."""
        moment = state["step"], state["evaluated"]
        if not self._config.checkpoint.keep or not state["step"] or moment == self._saved:
            return None

        def write(tensors: Callable[[Path], dict[str, int]]) -> Path:
            def fill(folder: Path) -> dict[str, int]:
                (folder / CONFIG).write_text(config_as_toml(self._config), encoding="utf-8")
                if adapted := self._weights.network.adapted:
                    adapted.active_peft_config.save_pretrained(str(folder))
                return tensors(folder)

            self._folder.flush_logs()  # a checkpoint must never be ahead of them
            whole = state | {"optimizer": self._optimizer.state_dict()}
            return self._checkpoints.write(whole, fill, self._config.checkpoint.keep)

        with uninterrupted():
            if not self._weights.sharded:
                path = self._world.on_main(lambda: write(self._write_own))
            elif self._shares_folder and WRITES_SHARDS:
                path = self._world.led_by_main(write, self._write_shards)
            else:
                path = self._world.led_by_main(
                    lambda gather: write(partial(self._write_gathered, gather)), self._gatherer()
                )
            self._saved, self._saved_at = moment, time.monotonic()
        return path

    def restore(self, checkpoint: Checkpoint) -> None:
        self._restore_weights(checkpoint)
        slots = self._parts(checkpoint, "optimizer")
        state, frozen = checkpoint.state["optimizer"], self._weights.network.frozen
        numbers = dict(_without(frozen, state["numbers"].items()))
        self._optimizer.load_state_dict(state | {"numbers": numbers}, slots)
        if self._reference:
            self._reference.load(self._parts(checkpoint, "reference"))

    def restore_best(self) -> int | None:
        """Only its weights, so no training may follow. Returns its step."""
        if best := self._world.on_main(self._checkpoints.best):
            self._world.on_main(best.verify)
            self._restore_weights(best)
        return best.step if best else None

    def _restore_weights(self, checkpoint: Checkpoint) -> None:
        trained, frozen = self._weights.trained, self._weights.network.frozen
        self._world.on_main(lambda: require_fit(checkpoint, trained, frozen))
        self._optimizer.load_values(self._parts(checkpoint, "weights"))
        self._weights.for_training()

    def _parts(self, checkpoint: Checkpoint, kind: str) -> Tensors:
        stored = _without(self._weights.network.frozen, read_tensors(checkpoint.path, kind).items())
        if not self._shares_folder:  # cloned, as the whole file would be sent with a view of it
            stored = self._world.from_main((key, values_of(t).clone()) for key, t in stored)
        for key, tensor in stored:
            yield key, values_of(self._weights.part(_parameter(key), tensor))

    def _tensors(self) -> dict[str, Iterable[tuple[str, Tensor]]]:
        """This process's own, by kind."""
        optimizer, reference = self._optimizer, self._reference
        kinds: dict[str, Iterable[tuple[str, Tensor]]] = {
            "weights": optimizer.values(),
            "optimizer": optimizer.slots(),
        }
        loads_again = isinstance(self._config.model.path, str) and not self._weights.network.adapted
        if reference and (reference.has_moved or not loads_again):
            kinds["reference"] = reference.values.items()
        return kinds

    def _write_own(self, folder: Path) -> dict[str, int]:
        for kind, tensors in self._tensors().items():
            write_tensors(folder, kind, tensors)
        return {}

    def _write_shards(self, folder: Path) -> dict[str, int]:
        shards: Any = self._weights
        checksums: dict[str, int] = {}
        for kind, tensors in self._tensors().items():
            placed = {key: shards.as_distributed(_parameter(key), own) for key, own in tensors}
            checksums |= write_shards(folder, kind, placed, self._world) if placed else {}
        return checksums

    def _gatherer(self) -> Callable[[tuple[str, str]], Tensor]:
        own = {(kind, key): t for kind, tensors in self._tensors().items() for key, t in tensors}
        return lambda asked: self._weights.whole(_parameter(asked[1]), own[asked])

    def _write_gathered(
        self, gather: Callable[[tuple[str, str]], Tensor], folder: Path
    ) -> dict[str, int]:
        for kind, tensors in self._tensors().items():
            write_tensors(folder, kind, ((key, gather((kind, key))) for key, _ in tensors))
        return {}


def _parameter(key: str) -> str:
    return key.partition("/")[0]


def _without(frozen: Collection[str], entries: Iterable[tuple[str, Any]]) -> Tensors:
    """Older checkpoints hold a multimodal model's towers too, which text never gave a gradient."""
    return ((key, value) for key, value in entries if _parameter(key) not in frozen)


def stored_shapes(checkpoint: Checkpoint) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in read_tensors(checkpoint.path, "weights").items()}


def require_fit(
    checkpoint: Checkpoint, trained: Mapping[str, Tensor], frozen: Collection[str]
) -> None:
    shapes = {
        name: shape for name, shape in stored_shapes(checkpoint).items() if name not in frozen
    }
    for name in sorted({*shapes, *trained}):
        now = trained[name].shape if name in trained else None
        if shapes.get(name) != now:
            was, is_now = (list(s) if s else "not trained" for s in (shapes.get(name), now))
            raise InputError(
                f"{checkpoint.path} does not fit: {name} was {was}, and is now {is_now}. "
                "Set model and lora as they were in its config.toml."
            )


@torch.no_grad()
def load_weights(checkpoint: Checkpoint, network: Network) -> None:
    trained = network.trained()
    require_fit(checkpoint, trained, network.frozen)
    for name, tensor in _without(network.frozen, read_tensors(checkpoint.path, "weights").items()):
        if isinstance(parameter := trained[name], LazyTensor):
            parameter.data = tensor.to(parameter.dtype)
        else:
            parameter.copy_(values_of(tensor))
