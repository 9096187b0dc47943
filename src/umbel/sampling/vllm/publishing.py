"""Write each version of the weights where vLLM can read it, and remove the one before."""

import secrets
import shutil
from pathlib import Path

from umbel.distributed.replicas import Replicas
from umbel.model.saving import Stored, save_network
from umbel.sampling.vllm.backend import Weights
from umbel.system.atomic import writing


class Publisher:
    def __init__(self, weights: Replicas, parent: Path, prefix: str) -> None:
        self._weights, self._parent = weights, parent.absolute()
        self._prefix = prefix
        # A resumed run counts its versions anew, under names that a server has not seen.
        self._attempt = weights.world.on_main(lambda: secrets.token_hex(3))
        self._number = 0

    def publish(self) -> Weights:
        self._number += 1
        name, network = f"{self._prefix}{self._attempt}-{self._number}", self._weights.network

        def write(stored: Stored) -> None:
            self.clear()
            with writing(self._parent):
                # Without a head of its own in the files, vLLM silently keeps its old one.
                save_network(network, None, stored, self._parent / name, untied=True)

        self._weights.read_on_main(write)
        kinds = bool(network.adapted), bool(self._weights.policy.tower and not network.adapted)
        return Weights(self._parent / name, name, self._number, *kinds)

    def clear(self) -> None:
        """Remove this run's versions, those of an attempt that was killed among them."""
        for old in self._parent.glob(f"{self._prefix}*"):
            shutil.rmtree(old, ignore_errors=True)
