"""Make each version of the weights available to vLLM: in a folder, from which the one before is
removed, or in pieces to be transferred."""

import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from transformers.core_model_loading import revert_weight_conversion

from umbel.distributed.replicas import Replicas
from umbel.model.saving import State, Stored, pieces, save_network
from umbel.sampling.vllm.backend import Pieces, Weights
from umbel.system.atomic import writing


class Publisher:
    def __init__(self, weights: Replicas, parent: Path, prefix: str, copies: bool) -> None:
        """If it `copies`, rank 0 keeps the pieces in main memory, and can send them by itself at
        any time."""
        self._weights, self.folder = weights, parent.absolute()
        self._prefix, self._copies = prefix, copies
        # A resumed run counts its versions anew, under names that a server has not seen.
        self._attempt = weights.world.on_main(lambda: secrets.token_hex(3))
        self._number = 0
        self._copy: list[State] = []
        self.transfers = False

    def publish(self) -> Weights:
        self._number += 1
        name, network = f"{self._prefix}{self._attempt}-{self._number}", self._weights.network
        kinds = bool(network.adapted), bool(self._weights.policy.tower and not network.adapted)
        if self.transfers:
            return Weights(None, name, self._number, *kinds, self.pieces())

        def write(stored: Stored) -> None:
            self.clear()
            with writing(self.folder):
                # Without a head of its own in the files, vLLM silently keeps its old one.
                save_network(network, None, stored, self.folder / name, untied=True)

        self._weights.read_on_main(write)
        return Weights(self.folder / name, name, self._number, *kinds)

    def pieces(self) -> Pieces:
        """Today's weights. Unless they are copied, they are read as they are asked for: from
        shards, by all processes together."""

        def copy(stored: Stored) -> None:
            self.clear()
            self._copy += self._as_in_files(lambda tensor: stored(tensor).to("cpu", copy=True))

        def read() -> Iterator[State]:
            with self._weights.read_by_all() as stored:
                yield from self._as_in_files(stored)

        if not self._copies:
            return read
        self._weights.read_on_main(copy)
        return lambda: self._copy

    def clear(self) -> None:
        """Remove this run's versions, those of an attempt that was killed among them."""
        self._copy.clear()
        for old in self.folder.glob(f"{self._prefix}*"):
            shutil.rmtree(old, ignore_errors=True)

    def _as_in_files(self, stored: Stored) -> Iterator[State]:
        model = self._weights.network.model
        for piece in pieces(model, stored, untied=True):
            yield {k: t.contiguous() for k, t in revert_weight_conversion(model, {**piece}).items()}
