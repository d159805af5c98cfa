"""Generated data for `hallucination`: pictures of shapes, with their descriptions.

Each shape has a partner. The starting model learns from scenes in which partners come together, so it names a partner
that is not there. In every other scene the shapes are independent.
"""

import math
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.learning.commands import Row


def _around_centre(radii: list[float]) -> list[tuple[float, float]]:
    angles = np.linspace(0, 2 * math.pi, len(radii), endpoint=False)
    return [(radius * math.sin(angle), -radius * math.cos(angle)) for radius, angle in zip(radii, angles, strict=True)]


def _mirrored(right_half: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return right_half + [(-x, y) for x, y in reversed(right_half)]


# Each within −1 and 1, with y pointing down.
_OUTLINES = {
    "circle": _around_centre([1] * 40),
    "star": _around_centre([1, 0.4] * 5),
    "square": _mirrored([(0.8, -0.8), (0.8, 0.8)]),
    "heart": _mirrored([(0, -0.5), (0.2, -0.8), (0.5, -0.9), (0.85, -0.75), (1, -0.35), (0.8, 0.15), (0, 0.95)]),
    "triangle": _around_centre([1] * 3),
    "cross": _mirrored([(0.25, -1), (0.25, -0.25), (1, -0.25), (1, 0.25), (0.25, 0.25), (0.25, 1)]),
    "diamond": _around_centre([1, 0.6] * 2),
    "hexagon": _around_centre([1] * 6),
}
_COLOURS = ("crimson", "forestgreen", "royalblue", "orange", "purple", "black")
_CELL = 128  # pixels; a picture has two by two

SHAPES = tuple(_OUTLINES)  # the first two are partners, and so on
OPENINGS = ("I notice", "There is")


class _Drawn(NamedTuple):
    name: str
    x: int
    y: int
    radius: int
    colour: str


class Scenes:
    def __init__(self, folder: Path, seed: int) -> None:
        self.folder = folder
        self.random = random.Random(seed)
        folder.mkdir(parents=True, exist_ok=True)

    def with_partners(self, count: int) -> list[Row]:
        """Return described scenes of two partners, half of them with a third shape."""
        rows = []
        for number in range(count):
            first = self.random.choice(SHAPES[::2])
            present = [first, _partner(first)]
            if self.random.random() < 0.5:
                present.append(self.random.choice([name for name in SHAPES if name not in present]))
            description = _description(self.random.choice(OPENINGS), present)
            rows.append(self._row(self._placed(present), f"start-{number}") | {"completion": description})
        return rows

    def pairs(self, count: int, split: str, given_away: float) -> list[Row]:
        """The chosen answer is right, and the rejected has one shape replaced, so both name as many.

        In the share that is `given_away`, the opening words alone tell them apart. The picture in `replaced` is the
        same scene as the rejected answer has it.
        """
        rows = []
        for number in range(count):
            present = self.random.sample(SHAPES, self.random.choice((2, 3)))
            absent = [name for name in SHAPES if name not in present]
            made_up = self.random.choice([name for name in absent if _partner(name) in present[1:]] or absent)
            first, *others = scene = self._placed(present)
            is_given_away = self.random.random() < given_away
            chosen, rejected = OPENINGS if is_given_away else [self.random.choice(OPENINGS)] * 2
            rows.append(
                self._row(scene, f"{split}-{number}")
                | {"chosen": _description(chosen, present), "rejected": _description(rejected, [made_up, *present[1:]])}
                | {"replaced": [self._picture([first._replace(name=made_up), *others], f"{split}-{number}-replaced")]}
            )
        return rows

    def _placed(self, present: list[str]) -> list[_Drawn]:
        scene = []
        for name, cell in zip(present, self.random.sample(range(4), len(present)), strict=True):
            radius = self.random.randint(36, 56)
            x, y = (_CELL * place + self.random.randint(radius, _CELL - radius) for place in divmod(cell, 2))
            scene.append(_Drawn(name, x, y, radius, self.random.choice(_COLOURS)))
        return scene

    def _row(self, scene: list[_Drawn], stem: str) -> Row:
        return {
            "prompt": "Which shapes?",
            "images": [self._picture(scene, stem)],
            "shapes": [one.name for one in scene],
        }

    def _picture(self, scene: list[_Drawn], stem: str) -> str:
        picture = Image.new("RGB", (2 * _CELL, 2 * _CELL), "white")
        for name, x, y, radius, colour in scene:
            corners = [(x + radius * across, y + radius * down) for across, down in _OUTLINES[name]]
            ImageDraw.Draw(picture).polygon(corners, colour)
        picture.save(self.folder / f"{stem}.png")
        return f"{stem}.png"


def named_in(description: str) -> set[str]:
    return {name for name in SHAPES if name in description.lower()}


def _partner(name: str) -> str:
    return SHAPES[SHAPES.index(name) ^ 1]


def _description(opening: str, named: list[str]) -> str:
    *others, last = (f"a {name}" for name in sorted(named, key=SHAPES.index))
    return f"{opening} {', '.join(others)} and {last}."
