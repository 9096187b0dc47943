"""Single turns from a vLLM that has the weights. Token ids go in and come out, never text."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from umbel.config.schema import SamplingConfig
from umbel.data.image_processor import ImageProcessor
from umbel.errors import InputError
from umbel.groups import Completion, Ending, Group
from umbel.images import has_images, images_in
from umbel.sampling.engine import Request
from umbel.sampling.sequences import has_stopped, text_of
from umbel.sampling.vllm.backend import GROUP, IMAGES, Backend, ImagePrompt, Job, VllmOutput
from umbel.system.randomness import keyed

# Every setting is sent, so that no default of the model's or the server's applies.
UNFILTERED = {"logprobs": 0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_MOST_STOPS = 4  # that vLLM takes. umbel cuts completions at the others itself


class JobEngine:
    def __init__(
        self,
        backend: Backend,
        tokenizer: Any,
        end_ids: Collection[int],
        images: ImageProcessor | None = None,
    ) -> None:
        self._images = images
        self._backend, self._tokenizer, self._end_ids = backend, tokenizer, end_ids

    def sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        jobs = [job for request in requests for job in self._jobs(request, settings)]
        written, groups = chain(*self._backend.generate(jobs)), []
        for request in requests:
            own = enumerate(islice(written, request.count))
            completions = (self._completion(each, request, n, settings) for n, each in own)
            groups.append(Group(request.prompt, tuple(completions)))
        return groups

    def _jobs(self, request: Request, settings: SamplingConfig) -> Iterator[Job]:
        common = UNFILTERED | {key: getattr(settings, key) for key in settings.filters}
        common |= {"stop": settings.stop[:_MOST_STOPS], "skip_special_tokens": False}
        common |= {"stop_token_ids": sorted(self._end_ids), GROUP: (request.key or [0])[-1]}
        ids = request.prompt.ids
        if (processor := self._images) and (images := images_in(ids)):
            pictures = [image.pixels() for image in images]
            sent = ImagePrompt(processor.collapsed(ids), pictures, dict(processor.options))
            common |= {IMAGES: sent, "logit_bias": {processor.token_id: -100.0}}
            ids = tuple(map(int, ids))

        def job(count: int, max_tokens: int, key: tuple[int, ...] | None) -> Job:
            own = {"n": count, "max_tokens": max_tokens, "temperature": 0.0}
            if key is not None:
                # Completion i takes seed + i, so neighbouring seeds would share completions.
                seed = int(keyed(*key).integers(2**52))
                own |= {"temperature": settings.temperature, "seed": seed}
            return ids, common | own

        drawing = sum(not request.is_greedy(index) for index in range(request.count))
        for turn in request.continuations[:drawing]:
            yield job(1, turn.max_tokens, (*(request.key or ()), turn.index, turn.drawn))
        if drawing and not request.continuations:
            yield job(drawing, settings.max_tokens, request.key)
        for index in range(drawing, request.count):
            yield job(1, request.continuation(index, settings.max_tokens).max_tokens, None)

    def _completion(
        self, written: VllmOutput, request: Request, index: int, settings: SamplingConfig
    ) -> Completion:
        most = request.continuation(index, settings.max_tokens).max_tokens
        ids, logprobs = written.ids, written.logprobs
        if has_images(own := request.prompt.ids) and written.prompt_ids != [*map(int, own)]:
            raise InputError(
                f"{request.prompt.place}: vLLM makes other tokens of the images than umbel does "
                f"({len(written.prompt_ids or ()):,} in the prompt, against {len(own):,}). Start "
                "a server with the run's model.processor_options as its --mm-processor-kwargs, or "
                'use sampling.engine = "builtin".'
            )
        ending: Ending = "stop" if written.finish_reason == "stop" else "length"
        if further := settings.stop[_MOST_STOPS:]:
            ends = (
                n for n in range(1, len(ids) + 1) if has_stopped(ids[:n], further, self._tokenizer)
            )
            if end := next(ends, None):
                ids, logprobs, ending = ids[:end], logprobs[:end], "stop"
        if ids and ids[-1] in self._end_ids:
            ending = "eos"
        if not ids or (ending == "length" and len(ids) < most):
            raise InputError(
                f"{request.prompt.place}: vLLM ended a completion after {len(ids)} tokens "
                f"({written.finish_reason}). Raise vllm.max_length, or the server's "
                f"--max-model-len, to {len(request.prompt.ids) + most} or more."
            )
        return Completion(
            ids=tuple(ids),
            text=text_of(ids, ending, self._tokenizer),
            ending=ending,
            trained_mask=(True,) * len(ids),
            sampler_logprobs=() if settings.filters else tuple(logprobs),
            entropy=-sum(logprobs) / len(ids),  # an estimate: it gives no distribution
        )
