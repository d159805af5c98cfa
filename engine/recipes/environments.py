"""The environments of the bundled recipes, which a config names as `demo:<name>`."""

import random
import re
from typing import Any

from PIL import Image

from forktune.data.sources.rings import SIDES, WHICH_DIGIT, WHICH_SIDE, Rings

Outcome = tuple[Any, float, bool]  # the observation, the reward, and whether the episode is done


class Lookups:
    """The room of somebody's boss takes `boss(NAME)`, then `room(NAME)`, and then the number. Each pays a third.

    The rows of `demo:lookups` have the question and a directory of their own.
    """

    def reset(self, person: str, bosses: dict[str, str], rooms: dict[str, int]) -> None:
        self.tables: dict[str, dict[str, Any]] = {"boss": bosses, "room": rooms}
        self.unpaid = {("boss", person), ("room", bosses[person])}
        self.answer = str(rooms[bosses[person]])

    def step(self, text: str) -> Outcome:
        call = re.fullmatch(r"(boss|room)\((\w+)\)", text.strip())
        if call is None:
            return None, (re.findall(r"\d+", text) == [self.answer]) / 3, True
        table, name = call.groups()
        reward = ((table, name) in self.unpaid) / 3
        self.unpaid.discard((table, name))
        return str(self.tables[table].get(name, "unknown")), reward, False


class Zoom:
    """The model names a side, is shown it close up, and must then give the red ring's digit. Only that is paid."""

    def reset(self, episode: int, seed: int) -> list[dict[str, Any]]:
        # The sides take turns. In a small batch with more of one, the model learns only to name that one.
        self.rings = Rings.drawn(random.Random(seed), red_side=SIDES[episode % 2])
        self.has_zoomed = False
        return [{"type": "image", "image": self.rings.whole()}, {"type": "text", "text": WHICH_SIDE}]

    def step(self, text: str) -> Outcome:
        if self.has_zoomed:
            return None, float(re.findall(r"\d+", text) == [str(self.rings.digits[self.rings.red_side])]), True
        side = re.search(r"left|right", text.lower())
        if side is None:
            return None, 0.0, True
        self.has_zoomed = True
        return [{"type": "image", "image": self._crop(side[0])}, {"type": "text", "text": WHICH_DIGIT}], 0.0, False

    def _crop(self, side: str) -> Image.Image:
        return self.rings.close_up(side)


class BlankZoom(Zoom):
    """The control: with nothing in its crops, nothing can be gained."""

    def _crop(self, side: str) -> Image.Image:
        return Image.new("RGB", self.rings.close_up(side).size, "white")
