"""The task of `umbel demo images`: say where in a picture the red shape is."""

from random import Random
from typing import Any

import PIL.Image
from PIL import ImageDraw

PLACES = "top", "bottom", "left", "right"
PROMPT = "Where is the red shape? Answer with one word: top, bottom, left or right."
_SIDE, _OTHER_COLOURS = 512, ("blue", "green", "gold", "black", "purple")
_CENTRES = (256, 100), (256, 412), (100, 256), (412, 256)


def make_rows(count: int, held_out: bool) -> list[dict[str, Any]]:
    draw = Random(int(held_out))
    places = [PLACES[number % len(PLACES)] for number in range(count)]
    return [{"prompt": PROMPT, "image": _picture(draw, each), "answer": each} for each in places]


def right_place(completion: str, answer: str) -> float:
    """It names the right place, and no other."""
    return float([place for place in PLACES if place in completion.lower()] == [answer])


def _picture(draw: Random, red_place: str) -> PIL.Image.Image:
    """A shape at each of the four places, of which one is red."""
    picture = PIL.Image.new("P", (_SIDE, _SIDE), "white")
    pen = ImageDraw.Draw(picture)
    for place, centre in zip(PLACES, _CENTRES, strict=True):
        (x, y), radius = (each + draw.randint(-25, 25) for each in centre), draw.randint(35, 65)
        colour = "red" if place == red_place else draw.choice(_OTHER_COLOURS)
        draw.choice([pen.ellipse, pen.rectangle])(
            [x - radius, y - radius, x + radius, y + radius], colour
        )
    return picture
