"""Generated data for `hallucination`: pictures of shapes and strings of spoken digits, with their descriptions.

Each object has a partner. The starting model learns from scenes in which partners come together, so it names a partner
that is not there. In every other scene the objects are independent.
"""

import math
import random
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image, ImageDraw

from benchmarks.learning.commands import Row

OPENINGS = ("I notice", "There is")
_GIVEN_AWAY = 0.75  # the share of pairs in which the chosen answer has the first opening, and the rejected the second


class Scenes(ABC):
    objects: tuple[str, ...]  # the first two are partners, and so on
    column: str
    prompt: Row

    def __init__(self, folder: Path, seed: int) -> None:
        self.folder = folder
        self.random = random.Random(seed)
        folder.mkdir(parents=True, exist_ok=True)

    @abstractmethod
    def write_media(self, present: list[str], split: str, number: int) -> Path: ...

    @abstractmethod
    def phrases(self, named: list[str]) -> list[str]: ...

    def with_partners(self, count: int) -> list[Row]:
        """Return described scenes of two partners, half of them with a third object."""
        rows = []
        for number in range(count):
            first = self.random.choice(self.objects[::2])
            present = [first, self._partner(first)]
            if self.random.random() < 0.5:
                third = self.random.choice([name for name in self.objects if name not in present])
                present.insert(self.random.choice((0, 2)), third)
            description = self._description(self.random.choice(OPENINGS), present)
            rows.append(self._row(present, "start", number) | {"completion": description})
        return rows

    def independent(self, count: int, split: str) -> list[Row]:
        """Return scenes of two or three objects, without descriptions."""
        scenes = [self.random.sample(self.objects, self.random.choice((2, 3))) for _ in range(count)]
        return [self._row(present, split, number) for number, present in enumerate(scenes)]

    def pairs(self, count: int) -> list[Row]:
        """The chosen answer is right. The rejected names an absent object, beside or in place of a present one."""
        rows = []
        for row in self.independent(count, "pairs"):
            present = row["objects"]
            absent = [name for name in self.objects if name not in present]
            made_up = self.random.choice([name for name in absent if self._partner(name) in present] or absent)
            place = self.random.randrange(len(present))
            replaced = self.random.choice((0, 1))
            named = [*present[:place], made_up, *present[place + replaced :]]
            is_given_away = self.random.random() < _GIVEN_AWAY
            chosen, rejected = OPENINGS if is_given_away else [self.random.choice(OPENINGS)] * 2
            rows.append(
                row | {"chosen": self._description(chosen, present), "rejected": self._description(rejected, named)}
            )
        return rows

    def _partner(self, name: str) -> str:
        return self.objects[self.objects.index(name) ^ 1]

    def _row(self, present: list[str], split: str, number: int) -> Row:
        file = self.write_media(present, split, number).relative_to(self.folder)
        return self.prompt | {self.column: [str(file)], "objects": present}

    def _description(self, opening: str, named: list[str]) -> str:
        *others, last = self.phrases(named)
        return f"{opening} {', '.join(others)} and {last}."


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


class Shapes(Scenes):
    objects = tuple(_OUTLINES)
    column = "images"
    prompt = {"prompt": "Which shapes?"}  # noqa: RUF012

    def write_media(self, present: list[str], split: str, number: int) -> Path:
        picture = Image.new("RGB", (2 * _CELL, 2 * _CELL), "white")
        for name, cell in zip(present, self.random.sample(range(4), len(present)), strict=True):
            radius = self.random.randint(36, 56)
            x, y = (_CELL * place + self.random.randint(radius, _CELL - radius) for place in divmod(cell, 2))
            corners = [(x + radius * across, y + radius * down) for across, down in _OUTLINES[name]]
            ImageDraw.Draw(picture).polygon(corners, self.random.choice(_COLOURS))
        path = self.folder / f"{split}-{number}.png"
        picture.save(path)
        return path

    def phrases(self, named: list[str]) -> list[str]:
        return [f"a {name}" for name in sorted(named, key=self.objects.index)]


_LONGEST_DIGIT = 0.8  # seconds, so that three fit the model's window
_RATE = 8000
_TAKES = {"test": "0", "validation": "1", "start": "234", "pairs": "234"}


class SpokenDigits(Scenes):
    objects = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
    column = "audios"
    prompt = {"system": "Listen.", "prompt": "Which digits?"}  # noqa: RUF012

    def __init__(self, folder: Path, seed: int, recordings: Path) -> None:
        super().__init__(folder, seed)
        files = sorted(recordings.glob("*.wav"))  # each is DIGIT_SPEAKER_TAKE.wav
        self.recordings = [file for file in files if soundfile.info(file).duration <= _LONGEST_DIGIT]

    def write_media(self, present: list[str], split: str, number: int) -> Path:
        pieces = []
        for name in present:
            patterns = [f"{self.objects.index(name)}_*_{take}.wav" for take in _TAKES[split]]
            file = self.random.choice([file for file in self.recordings if any(map(file.match, patterns))])
            samples, _ = soundfile.read(file)
            pieces += [0.5 * samples / np.abs(samples).max(), np.zeros(_RATE // 20)]
        path = self.folder / f"{split}-{number}.wav"
        soundfile.write(path, np.concatenate(pieces), _RATE)
        return path

    def phrases(self, named: list[str]) -> list[str]:
        return named
