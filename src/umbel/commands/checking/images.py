"""What the images cost in tokens, and which of the processor's options would lower that."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from umbel.config.differences import format_value
from umbel.data.image_processor import ImageProcessor
from umbel.errors import InputError
from umbel.groups import Group
from umbel.images import images_in


def image_cost(groups: Sequence[Group], processor: ImageProcessor | None) -> str:
    sizes = [image.size for group in groups for image in images_in(group.prompt.ids)]
    if not processor or not sizes:
        return ""
    costs = {size: processor.expansion(size).tokens for size in sizes}
    share = sum(map(costs.__getitem__, sizes)) / sum(len(group.prompt.ids) for group in groups)
    mean, largest = fmean(map(costs.__getitem__, sizes)), max(costs, key=costs.__getitem__)
    text = (
        f"An image costs {mean:,.0f} tokens on average, and images are {share:.0%} of the prompts."
    )
    for name, value in _cheaper(processor):
        with suppress(InputError):
            other = processor.with_options({name: value})
            if (tokens := other.expansion(largest).tokens) < costs[largest]:
                return (
                    f"{text} With model.processor_options.{name} = {format_value(value)}, the "
                    f"largest would cost {tokens:,} in place of {costs[largest]:,}."
                )
    return f"{text} The processor has no option that is known to lower that."


def _cheaper(processor: ImageProcessor) -> Iterator[tuple[str, Any]]:
    """Options to try: no tiles, or else half the longest edge."""
    for name in ("do_image_splitting", "do_pan_and_scan", "crop_to_patches"):
        yield name, False
    size = dict(processor.options.get("size") or processor.processor.image_processor.size)
    for divisor in (2, 16, 256) if size.get("longest_edge") else ():  # it may be an area
        longest = size["longest_edge"] // divisor
        yield "size", {key: min(value, longest) for key, value in size.items() if value}
