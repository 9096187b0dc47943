"""A user's script, for a launcher to start. It trains each config of a JSON file in turn.

Every process notes how each run ended for it, and which weights it was left with.
"""

import gc
import json
import os
import resource
import signal
import sys
import time
import zlib
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import torch

import umbel
import umbel.model.saving
import umbel.trainer

RANK = int(os.environ.get("RANK", 0))
FILE_LIMIT = resource.getrlimit(resource.RLIMIT_FSIZE)


def letters(completion, flat=False):
    return (
        0.0 if flat else sum(map(str.islower, completion)) + zlib.crc32(completion.encode()) / 2**33
    )


def raises_on_one(completion, trainer_state):
    if RANK == 1 and trainer_state.global_step == 1:
        raise KeyError("only here")
    return letters(completion)


def slow_on_one(completions):
    time.sleep(7 * RANK)  # longer than the distributed.timeout_seconds that goes with it
    return list(map(letters, completions))


def signalled_on_one(completion, trainer_state):
    if RANK == 1 and trainer_state.global_step == 1:
        signal.raise_signal(signal.SIGTERM)
    return letters(completion)


def warns_on_one(completion, log_warning):
    if RANK == 1:
        log_warning("said by process 1")
    return letters(completion)


def fills_the_disk_of_one(completion, trainer_state):
    if RANK == 1 and trainer_state.global_step == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, FILE_LIMIT[1]))
    return letters(completion)


class Game:
    def reset(self, seed):
        return f" {seed % 9}"

    def step(self, text):
        return "?" * len(text), letters(text), zlib.crc32(text.encode()) % 3 == 0


class Saving(umbel.Listener):
    """Saves the model that it is shown at each step, or notes why it cannot."""

    def on_start(self, control):
        self.control = control

    def on_record(self, record):
        folder = self.control.path / f"seen-{record.step}"
        try:
            self.control.model.save_pretrained(folder)
        except umbel.InputError as error:
            folder.with_suffix(".txt").write_text(str(error))


def held(components):
    """A checksum of this process's trained weights, and the bytes of them and their state."""
    masters = [each.detach() for _, each in components.optimizer.values()]
    kept = [*masters, *(each for _, each in components.optimizer.slots())]
    if components.weights.sharded:
        kept += components.weights.network.model.parameters()
    checksum = zlib.crc32(torch.cat([each.flatten() for each in masters]).numpy().tobytes())
    return {"checksum": checksum, "bytes": sum(each.nbytes for each in kept)}


def main(path):
    loop, outcomes = umbel.trainer._loop, {}

    def noting(session):
        loop(session)
        outcomes[name] = held(session.components)

    umbel.trainer._loop, umbel.model.saving.PIECE_BYTES = noting, 1
    for name, keys in json.loads(Path(path).read_text()).items():
        try:
            if name == "three of eight":
                outcomes[name] = import_module("scripted").three_of_eight(**keys)
            elif name.endswith("apart"):  # under /proc/self/cwd, one path is two folders
                with chdir("elsewhere" if RANK else "."):
                    umbel.train(**keys)
            else:
                umbel.train(**keys, listeners=[Saving()] * name.endswith(("full", "offline")))
        except (Exception, SystemExit) as error:
            outcomes[name] = {"error": f"{type(error).__name__}: {error}"}
        resource.setrlimit(resource.RLIMIT_FSIZE, FILE_LIMIT)
        gc.freeze()  # every run ends with a collection, which would walk all of torch again
    Path(f"{path}.{RANK}").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(sys.argv[1])
