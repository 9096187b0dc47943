"""What umbel needs of a vLLM, wherever it runs."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor

SUPPORTED = "umbel supports vLLM 0.32 to 0.35"

Job = tuple[Sequence[int], dict[str, Any]]  # a prompt's ids, and vLLM's sampling parameters
Pieces = Callable[[], Iterable[dict[str, Tensor]]]  # a whole model, named as in its files
GROUP = "group"  # among those parameters, the number of its group in the step
IMAGES = "images"  # and the `ImagePrompt` that is sent in place of the ids


class ImagePrompt(NamedTuple):
    ids: list[int]  # with one token for each image, which vLLM expands again
    pictures: list[Any]  # PIL's
    options: dict[str, Any]  # for the processor


def sampling_parameters(job: Job) -> dict[str, Any]:
    return {name: value for name, value in job[1].items() if name not in (GROUP, IMAGES)}


class VllmOutput(NamedTuple):
    ids: list[int]
    logprobs: list[float]
    finish_reason: str
    prompt_ids: list[int] | None = None  # what it made of an `ImagePrompt`


class Weights(NamedTuple):
    """One version. vLLM caches by path, name and number, so all three are new for each."""

    folder: Path | None  # unless it is transferred
    name: str
    number: int
    is_adapter: bool
    # Loading one, even unchanged, drops vLLM's features of images but not its record of them.
    has_tower: bool = False
    pieces: Pieces | None = None


class Interrupted(Exception):
    """vLLM went away in the middle of a rollout, and has lost the weights that it was given."""


class Receiver(Protocol):
    """One vLLM, as the end of a weight transfer."""

    def receive(self, pieces: Pieces) -> None: ...

    def checksums(self) -> dict[str, str]:
        """Of each tensor that it holds."""


class Backend(Protocol):
    @property
    def receivers(self) -> Sequence[Receiver]: ...

    def start(self) -> None:
        """Raise if it cannot serve this run."""

    def load(self, weights: Weights) -> None:
        """Begin a round, in which it samples from `weights` and keeps its prefix cache."""

    def generate(self, jobs: list[Job]) -> list[list[VllmOutput]]:
        """Per job, its completions."""

    def probe(self, job: Job) -> dict[str, list[VllmOutput]]:
        """Its completions from each vLLM that will sample in this round, by name."""

    def rest(self) -> None:
        """End the round."""

    def stop_transfers(self) -> None:
        """After one has failed. All weights will come in folders."""

    def close(self) -> None: ...
