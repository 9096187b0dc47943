"""Try weight transfer at start-up, by vLLM's checksums of the tensors that it holds.

Those are of its own fused and split layout, so they compare only with each other. Every one must
change when other weights are sent. And the real weights must give those that vLLM had from the
model's files; or, if it held others, the same ones twice.
"""

import hashlib
from collections.abc import Sequence

from umbel.distributed.world import World
from umbel.errors import TrainingError, first_line
from umbel.sampling.vllm.backend import Pieces, Receiver
from umbel.system.signals import uninterrupted

_OF_NOTHING = hashlib.sha256().hexdigest()  # a weight that vLLM has moved elsewhere


def why_not_transferred(world: World, receivers: Sequence[Receiver], pieces: Pieces) -> str | None:
    """`receivers` are this process's. All processes get the same answer."""

    def checksums_after(sent: Pieces | None) -> dict[str, str]:
        def own() -> dict[str, str]:
            found: dict[str, str] = {}
            try:
                for number, receiver in enumerate(receivers):
                    if sent:
                        receiver.receive(sent)
                    place = f"{world.rank}.{number}"
                    found |= {f"{place} {k}": v for k, v in receiver.checksums().items()}
            except Exception as error:  # CUDA's, NCCL's and vLLM's own
                raise TrainingError(first_line(error)) from None
            return found

        return {key: value for each in world.together(own) for key, value in each.items()}

    try:
        with uninterrupted():  # which would leave vLLM with the other weights
            before = checksums_after(None)
            other = checksums_after(lambda: ({k: t + 1 for k, t in p.items()} for p in pieces()))
            real = checksums_after(pieces)
            expected = before if real == before else checksums_after(pieces)
    except TrainingError as error:
        return str(error)
    for key, checksum in real.items():
        name = key.rpartition(":")[2].split()[-1]
        if checksum == other[key] != _OF_NOTHING:
            return f"A transfer does not reach its {name}."
        if checksum != expected[key]:
            return f"Two transfers of the same weights left its {name} different."
    return None if real else "It gives no checksums."
