"""The model's own processor, which says what tokens and what tensors an image becomes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import PIL.Image
import torch

from umbel.errors import InputError, first_line, suggestion
from umbel.images import Image, ImageToken, images_in, split_at_images

_KEY = "model.processor_options"


class ImageError(InputError):
    """Of one prompt, whose place the message lacks."""


class Expansion(NamedTuple):
    text: str  # what the processor writes in the place of an image's one token
    features: int  # how many placeholder ids that holds
    tokens: int


def image_token_id(architecture: Any) -> int | None:
    """The id in whose place a model that reads images puts their features."""
    has_tower = getattr(architecture, "vision_config", None) is not None
    return getattr(architecture, "image_token_id", None) if has_tower else None


class ImageProcessor:
    def __init__(self, load: Callable[[], Any], token_id: int, options: Mapping[str, Any]) -> None:
        """Nothing is loaded until there is an image."""
        self._load, self.token_id, self.options = load, token_id, options
        self.expansion = lru_cache(4096)(self._expansion)

    @cached_property
    def processor(self) -> Any:
        processor = self._load()
        if not isinstance(getattr(processor, "image_token", None), str):
            raise InputError(
                f"model: its processor, {type(processor).__name__}, has no token for an image, so "
                "umbel cannot tell where one goes. Choose another model."
            )
        known = getattr(processor.image_processor.valid_kwargs, "__annotations__", {})
        for name in sorted(self.options.keys() - known.keys()):
            raise InputError(
                f"{_KEY}.{name}: the model's image processor has no such option. Choose from "
                f"{', '.join(sorted(known))}.{suggestion(name, known)}"
            )
        return processor

    def with_options(self, options: Mapping[str, Any]) -> "ImageProcessor":
        return ImageProcessor(lambda: self.processor, self.token_id, {**self.options, **options})

    @property
    def token(self) -> str:
        """What a chat template writes for an image."""
        return self.processor.image_token

    def process(self, text: str, pictures: Sequence[Any]) -> dict[str, Any]:
        """The model's inputs for one row, whose `text` has a `token` for each of `pictures`."""
        processor, keys = self.processor, {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            return dict(processor(text=[text], images=[[*pictures]], **keys, **self.options))
        except (ValueError, TypeError, KeyError, ZeroDivisionError) as error:
            sizes = ", ".join(f"{each.width}x{each.height}" for each in pictures)
            raise ImageError(
                f"the model's processor refused an image of {sizes}: {first_line(error)}. Change "
                f"the image, or {_KEY}."
            ) from None

    def alone(self, image: Image) -> dict[str, Any]:
        """The model's inputs for one image between two letters."""
        return self.process(f"a{self.token}a", [image.pixels()])

    def own_inputs(self, ids: Sequence[int]) -> dict[str, Any]:
        """What the model's own forward pass takes, for one sequence that has images."""
        pictures = [image.pixels() for image in images_in(ids)]
        inputs = self.process(" ".join([self.token] * len(pictures)), pictures)
        own, shape = torch.tensor([[*ids]]), inputs["input_ids"].shape
        is_image = torch.tensor([[type(token) is ImageToken for token in ids]])
        # What else has a value for each token says whether that is an image's.
        kinds = {
            k: is_image.to(v.dtype) for k, v in inputs.items() if getattr(v, "shape", 0) == shape
        }
        return inputs | kinds | {"input_ids": own, "attention_mask": torch.ones_like(own)}

    def encode(self, text: str, tokenize: Callable[[str], list[int]]) -> list[int]:
        """The ids of a text that has marks of images."""
        pieces = split_at_images(text)
        texts = (p if isinstance(p, str) else self.expansion(p.size).text for p in pieces)
        ids = tokenize("".join(texts))
        places = [number for number, token in enumerate(ids) if token == self.token_id]
        tokens = [
            ImageToken(self.token_id, image, number)
            for image in pieces
            if isinstance(image, Image)
            for number in range(self.expansion(image.size).features)
        ]
        if len(places) != len(tokens):
            raise ImageError("the text spells the model's own token for an image. Remove that.")
        for place, token in zip(places, tokens, strict=True):
            ids[place] = token
        return ids

    def collapsed(self, ids: Sequence[int]) -> list[int]:
        """With `token` in the place of each image's expansion, as before the processor."""
        tokenizer, found, start = self.processor.tokenizer, list[int](), 0
        added, firsts = (
            tokenizer.added_tokens_decoder,
            [n for n, each in enumerate(ids) if images_in([each])],
        )

        def without(words: Sequence[int], before: str, after: str) -> list[int]:
            """Plain text at an expansion's ends may share a token with its neighbours."""
            if not (before or after):
                return [*words]
            text = tokenizer.decode([*words]).removeprefix(before).removesuffix(after)
            return tokenizer(text, add_special_tokens=False)["input_ids"]

        def between(part: Sequence[int], before: str, after: str) -> list[int]:
            runs = [[*run] for _, run in groupby(part, added.__contains__)]
            ends = ((before * (n == 0), after * (n == len(runs) - 1)) for n in range(len(runs)))
            return [t for run, own in zip(runs, ends, strict=True) for t in without(run, *own)]

        trailing = ""
        for first, image in zip(firsts, images_in(ids), strict=True):
            own = tokenizer(self.expansion(image.size).text, add_special_tokens=False)["input_ids"]
            controls = [n for n, each in enumerate(own) if each in added]
            opening = first - own.index(self.token_id) + controls[0]
            found += between(ids[start:opening], trailing, tokenizer.decode(own[: controls[0]]))
            found.append(tokenizer.convert_tokens_to_ids(self.token))
            start = opening + controls[-1] - controls[0] + 1
            trailing = tokenizer.decode(own[controls[-1] + 1 :])
        return found + between(ids[start:], trailing, "")

    def _expansion(self, size: tuple[int, int]) -> Expansion:
        """It depends only on the size, which is checked when the tower runs."""
        tokenizer = self.processor.tokenizer
        ids = self.process(f"a{self.token}a", [PIL.Image.new("RGB", size)])["input_ids"][0].tolist()
        added = tokenizer.added_tokens_decoder
        text = "".join(
            "".join(added[each].content for each in run) if is_added else tokenizer.decode([*run])
            for is_added, run in groupby(ids, added.__contains__)
        )
        text = text.partition("a")[2].rpartition("a")[0]
        return Expansion(text, ids.count(self.token_id), len(ids) - 2)
