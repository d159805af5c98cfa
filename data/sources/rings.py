"""The scenes of the zoom demo: a red and a blue ring, each around a digit that only a close-up shows."""

import random
from typing import NamedTuple, Self

from PIL import Image, ImageDraw, ImageFont

SIDES = ("left", "right")
WHICH_SIDE = "Is the red ring on the left or on the right?"
WHICH_DIGIT = "Which digit is this?"

_SIZE = 256
_RED = (220, 30, 30)
_BLUE = (40, 80, 220)


class Rings(NamedTuple):
    red_side: str
    digits: dict[str, int]  # by side
    centres: dict[str, tuple[int, int]]

    @classmethod
    def drawn(cls, rng: random.Random, red_side: str) -> Self:
        digits = rng.sample(range(10), 2)
        centres = [(x + rng.randint(-6, 6), _SIZE // 2 + rng.randint(-15, 15)) for x in (64, 192)]
        return cls(red_side, dict(zip(SIDES, digits, strict=True)), dict(zip(SIDES, centres, strict=True)))

    def whole(self) -> Image.Image:
        """From here a digit is only a dot."""
        image = Image.new("RGB", (_SIZE, _SIZE), "white")
        pen = ImageDraw.Draw(image)
        for side in SIDES:
            pen.circle(self.centres[side], 54, outline=_RED if side == self.red_side else _BLUE, width=26)
            pen.circle(self.centres[side], 2, fill="black")
        return image

    def close_up(self, side: str) -> Image.Image:
        image = Image.new("RGB", (_SIZE, _SIZE), "white")
        font = ImageFont.load_default(180)
        ImageDraw.Draw(image).text((_SIZE / 2, _SIZE / 2), str(self.digits[side]), "black", font, anchor="mm")
        return image
