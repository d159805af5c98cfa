"""The scenes of the zoom demo: two rings, one of them red, each around a digit that only a close-up shows."""

import random
from typing import NamedTuple, Self

from PIL import Image, ImageDraw, ImageFont

SIDES = ("left", "right")
WHICH_SIDE = "Is the red ring on the left or on the right?"
WHICH_DIGIT = "Which digit is this?"

_SIZE = 256
_RED = (220, 30, 30)
_OTHER_COLOURS = ((40, 80, 220), (40, 160, 60), (60, 60, 60))


class Rings(NamedTuple):
    red_side: str
    digits: dict[str, int]  # by side
    colours: dict[str, tuple[int, int, int]]
    centres: dict[str, tuple[int, int]]

    @classmethod
    def drawn(cls, rng: random.Random) -> Self:
        red_side, other_colour = rng.choice(SIDES), rng.choice(_OTHER_COLOURS)
        return cls(
            red_side,
            digits=dict(zip(SIDES, rng.sample(range(10), 2), strict=True)),
            colours={side: _RED if side == red_side else other_colour for side in SIDES},
            centres={
                side: (x + rng.randint(-12, 12), rng.randint(70, 186)) for side, x in zip(SIDES, (64, 192), strict=True)
            },
        )

    def whole(self) -> Image.Image:
        """From here a digit is only a dot."""
        image = Image.new("RGB", (_SIZE, _SIZE), "white")
        pen = ImageDraw.Draw(image)
        for side in SIDES:
            pen.circle(self.centres[side], 44, outline=self.colours[side], width=12)
            pen.circle(self.centres[side], 2, fill="black")
        return image

    def close_up(self, side: str) -> Image.Image:
        image = Image.new("RGB", (_SIZE, _SIZE), "white")
        font = ImageFont.load_default(180)
        ImageDraw.Draw(image).text((_SIZE / 2, _SIZE / 2), str(self.digits[side]), "black", font, anchor="mm")
        return image
