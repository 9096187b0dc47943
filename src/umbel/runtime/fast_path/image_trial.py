"""Try prompts with images on the fast path, against the model's own forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import PIL.Image
import torch

from umbel.config.schema import SamplingConfig
from umbel.config.training import MemoryConfig
from umbel.data.image_processor import ImageProcessor
from umbel.data.literal import LiteralTokenizer
from umbel.errors import InputError
from umbel.groups import Prompt
from umbel.images import image_of
from umbel.model.comparison import Comparison, own_logprobs
from umbel.model.forwards import forwards_replaced
from umbel.model.packing import Sample
from umbel.model.policy import Policy
from umbel.model.towers import tower_layers
from umbel.runtime.fast_path.trials import failure_of
from umbel.sampling.engine import Request
from umbel.sampling.routing import LocalEngine

_SIZES = (112, 84), (56, 112)
_TEXT = "Look at {} and then at {}. What do they show?"
_NEW_TOKENS = 4


def why_not_shared(
    policy: Policy, processor: ImageProcessor, tokenizer: Any, memory: MemoryConfig
) -> str | None:
    """Raises if the model's own forward pass cannot be given images either."""
    model, pictures = (
        policy.model,
        [PIL.Image.effect_mandelbrot(s, (-2, -1, 1, 1), 20) for s in _SIZES],
    )
    images = [image_of(each.convert("RGB")) for each in pictures]
    text = _TEXT.format(*(image.mark for image in images))
    ids = tuple(LiteralTokenizer(tokenizer, processor).encode(text))
    if why := _unlike_the_processor(processor, ids, [image.pixels() for image in images]):
        raise InputError(f"model: umbel cannot give it images, as {why}. Choose another model.")
    if not policy.plan.shared_prompts:
        return "text is not on the fast path"
    comparison = Comparison(model, tuple(tokenizer(_TEXT)["input_ids"]))

    def compare() -> None:
        settings = SamplingConfig(max_tokens=_NEW_TOKENS)
        request = Request(Prompt({}, "the trial", text, text, text, ids), 1, (0,))
        engine = LocalEngine(policy, tokenizer, settings, memory, lambda _text: None)
        (sampled,) = engine.sample([request], settings)[0].completions
        sample = Sample(0, 0, ids, sampled.ids)
        expected = own_logprobs(model, [sample], 1.0, processor)
        found = torch.tensor(sampled.sampler_logprobs), policy.logprobs([sample], 1.0)[0]
        for logprobs, what in zip(found, ("sampling", "a tree"), strict=True):
            comparison.require_same_logprobs(logprobs, expected, f"{what} with images")

    with torch.inference_mode(False), torch.no_grad(), _shallow_towers(model):
        return failure_of(compare)


def _unlike_the_processor(
    processor: ImageProcessor, ids: tuple[int, ...], pictures: list[Any]
) -> str:
    found = processor.own_inputs(ids)
    expected = processor.process(_TEXT.format(*[processor.token] * len(pictures)), pictures)
    for name, value in expected.items():
        if isinstance(value, torch.Tensor) and not value.equal(found[name]):
            return f"its processor makes {name} in a way that umbel does not follow"
    return ""


@contextmanager
def _shallow_towers(model: Any) -> Iterator[None]:
    """Both sides run the same tower, and it can take minutes. So only its first layer runs, and
    the others return their input, if that is the kind of thing that the first returns."""
    first, *later = tower_layers(model) or [torch.nn.Identity()]
    keeps_shape: list[bool] = []

    def note(_module: Any, args: Any, output: Any) -> None:
        keeps_shape[:] = [bool(args) and getattr(output, "shape", None) == args[0].shape]

    def skipping(forward: Any) -> Any:
        return lambda *args, **kwargs: args[0] if any(keeps_shape) else forward(*args, **kwargs)

    skipped = {layer: skipping(layer.forward) for layer in later if type(layer) is type(first)}
    with first.register_forward_hook(note), forwards_replaced(skipped):
        yield
