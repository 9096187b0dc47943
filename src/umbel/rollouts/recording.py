"""A rollout's results in JSON's types, so that another process or a resumed run can have them."""

import base64
import io
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

import PIL.Image

from umbel.config.schema import SamplingConfig
from umbel.groups import Completion, Prompt, RolloutBatch, ScoredGroup, Transcript
from umbel.images import Image, ImageToken, image_of, images_in
from umbel.rewards.arguments import TrainerState
from umbel.rollouts.rollout import Rollout
from umbel.sampling.engine import Request
from umbel.store.folder import plain

Recording = list[dict[str, Any]]  # an entry for each call of `Rollout.run`
_SET_BY_RESET = "given", "with_system", "text"


class Recorder:
    def __init__(self, rollout: Rollout) -> None:
        self._rollout, self.recording = rollout, Recording()

    def run(
        self, requests: Sequence[Request], settings: SamplingConfig, state: TrainerState
    ) -> RolloutBatch:
        """It returns what a `Replay` will, so that all processes and runs have the same."""
        batch = self._rollout.run(requests, settings, state)
        groups = [*map(_written, requests, batch.groups)]
        call = {"requests": _checksum(requests), "groups": groups, "metrics": plain(batch.metrics)}
        self.recording.append(call)
        return _replayed(call, requests)


class Replay:
    """Where the recording has nothing for the requests, `otherwise` samples them."""

    def __init__(self, recording: Recording, otherwise: Rollout) -> None:
        self._calls, self._otherwise = iter(recording), otherwise

    def run(
        self, requests: Sequence[Request], settings: SamplingConfig, state: TrainerState
    ) -> RolloutBatch:
        if (call := next(self._calls, None)) and call["requests"] == _checksum(requests):
            return _replayed(call, requests)
        return self._otherwise.run(requests, settings, state)


def _checksum(requests: Sequence[Request]) -> int:
    asked = [(r.prompt.text, r.prompt.ids, r.count, [*map(int, r.key or ())]) for r in requests]
    return zlib.crc32(ascii(asked).encode())


def _replayed(call: dict[str, Any], requests: Sequence[Request]) -> RolloutBatch:
    groups = (_read(each, r.prompt) for each, r in zip(call["groups"], requests, strict=True))
    return RolloutBatch(tuple(groups), dict(call["metrics"]))


def _written(request: Request, group: ScoredGroup) -> dict[str, Any]:
    """The request's prompt is left out, as its row need not be JSON."""
    prompt, known = group.prompt, images_in(request.prompt.ids)
    sequences = prompt.ids, *(each.ids for each in group.completions)
    images = {image for ids in sequences for image in images_in(ids)} - {*known}
    changed = {name: plain(getattr(prompt, name)) for name in _SET_BY_RESET}
    return {
        "prompt": prompt.ids != request.prompt.ids and changed | {"ids": _spelled(prompt.ids)},
        "images": [_png(image) for image in sorted(images, key=lambda each: each.digest)],
        "completions": [
            {
                **vars(each),
                "ids": _spelled(each.ids),
                "transcript": each.transcript and plain(asdict(each.transcript)),
            }
            for each in group.completions
        ],
        **{name: plain(getattr(group, name)) for name in ("scores", "raw_scores", "extras")},
        "rewards": plain([*group.rewards.items()]),  # in order, however the JSON is sorted
        "weights_step": group.weights_step,
    }


def _read(written: dict[str, Any], prompt: Prompt) -> ScoredGroup:
    pictures = (PIL.Image.open(io.BytesIO(base64.b64decode(each))) for each in written["images"])
    images = (*images_in(prompt.ids), *(image_of(each.convert("RGB")) for each in pictures))
    by_digest = {image.digest: image for image in images}

    def ids(spelled: Iterable[Any]) -> tuple[int, ...]:
        return tuple(
            each if isinstance(each, int) else ImageToken(each[0], by_digest[each[1]], each[2])
            for each in spelled
        )

    def completion(fields: dict[str, Any]) -> Completion:
        own = {name: tuple(fields[name]) for name in ("trained_mask", "sampler_logprobs")}
        fields = {**fields, **own, "ids": ids(fields["ids"])}
        fields["transcript"] = fields["transcript"] and _transcript(fields["transcript"])
        return Completion(**fields)

    if changed := written["prompt"]:
        prompt = replace(prompt, **changed | {"ids": ids(changed["ids"])})
    return ScoredGroup(
        prompt,
        tuple(map(completion, written["completions"])),
        tuple(written["scores"]),
        tuple(written["raw_scores"]),
        {name: tuple(scores) for name, scores in written["rewards"]},
        {name: tuple(values) for name, values in written["extras"].items()},
        weights_step=written["weights_step"],
    )


def _transcript(fields: dict[str, Any]) -> Transcript:
    own = {name: tuple(fields[name]) for name in ("tools", "texts")}
    fields = {**fields, **own, "calls": tuple(map(tuple, fields["calls"]))}
    return Transcript(**fields)


def _spelled(ids: Sequence[int]) -> list[Any]:
    return [[int(t), t.image.digest, t.number] if type(t) is ImageToken else t for t in ids]


def _png(image: Image) -> str:
    image.pixels().save(data := io.BytesIO(), "PNG")
    return base64.b64encode(data.getvalue()).decode()
