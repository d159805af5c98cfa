"""The intersection over union of the boxes that a response writes and those in a column."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from forktune.data.column_names import lookup
from forktune.data.errors import InputError
from forktune.data.media.decoding import stored_size
from forktune.data.row import Row
from forktune.engine.config import reward_schema
from forktune.engine.rewards.base import Reward, RewardContext, RewardInput
from forktune.engine.rewards.reasoning import final_answers

_NUMBER = r"(-?\d{1,9}(?:\.\d+)?(?:e-\d\d?)?|\.\d+)"
_BETWEEN = r"(?:\s*,\s*|\s+)"
_CORNER = f"{_NUMBER}{_BETWEEN}{_NUMBER}"
_BETWEEN_CORNERS = rf"(?:\s*[])]{_BETWEEN}?[\[(]\s*|{_BETWEEN})"
# As in [1, 2, 3, 4], (1,2),(3,4) and <box>1 2 3 4</box>.
_CORNERS = re.compile(rf"[\[(>]\s*{_CORNER}{_BETWEEN_CORNERS}{_CORNER}\s*(?=[])<])")
_LOC_TOKENS = re.compile(r"<loc(\d{4})>" * 4)  # PaliGemma's, which have y before x


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        return max(0.0, self.right - self.left) * max(0.0, self.bottom - self.top)

    def within(self, width: float, height: float) -> "Box":
        """Return it in fractions of an image of this size."""
        return Box(self.left / width, self.top / height, self.right / width, self.bottom / height)

    def iou(self, other: "Box") -> float:
        shared = Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:])).area
        return shared and shared / (self.area + other.area - shared)


def boxes_in(text: str) -> list[Box]:
    boxes = [Box(*map(float, corners)) for corners in _CORNERS.findall(f"[{text}]")]
    return boxes + [Box(*map(float, (x1, y1, x2, y2))) for y1, x1, y2, x2 in _LOC_TOKENS.findall(text)]


def overlap(found: list[Box], wanted: list[Box]) -> float:
    """Pair the boxes up from the highest IoU down. One that is left over counts as 0, so guesses do not pay."""
    if not found and not wanted:
        return 1.0
    pairs = [(one.iou(other), a, b) for (a, one), (b, other) in itertools.product(enumerate(found), enumerate(wanted))]
    total, paired_found, paired_wanted = 0.0, set(), set()
    for iou, a, b in sorted(pairs, reverse=True):
        if a not in paired_found and b not in paired_wanted:
            total += iou
            paired_found.add(a)
            paired_wanted.add(b)
    return total / max(len(found), len(wanted))


class Iou(Reward):
    def __init__(self, settings: reward_schema.IouReward, context: RewardContext) -> None:
        self.settings = settings
        self.renderer = context.renderer

    def __call__(self, groups: Sequence[RewardInput]) -> list[float]:
        scores = []
        for group in groups:
            wanted = self.wanted(group.row)
            size = self._size(group.row, self.settings.response_units)
            for text in final_answers(group, self.renderer):
                scores.append(overlap([box.within(*size) for box in boxes_in(text)], wanted))
        return scores

    def wanted(self, row: Row) -> list[Box]:
        column = self.settings.column
        value = lookup(row.example.columns, column)
        boxes = list(_boxes_of(value))
        if (not boxes and re.search(r"\d", str(value))) or any(box.area == 0 for box in boxes):
            raise InputError(
                f'{row.place}: "{column}" is {value!r:.60}, but the iou reward needs boxes as [left, top, right, '
                "bottom]. If they are [x, y, width, height], as COCO's are, convert them with data.map."
            )
        size = self._size(row, self.settings.column_units)
        return [box.within(*size) for box in boxes]

    def _size(self, row: Row, units: str | int | None) -> tuple[float, float]:
        """Return the image's width and height in these units."""
        if not isinstance(units, str):
            return units or 1, units or 1
        files = row.example.media.get("image", [])
        if len(files) != 1:
            raise InputError(f"{row.place}: the iou reward's units need one image, and the row has {len(files)}.")
        return stored_size(files[0]) if units == "pixels" else self.renderer.seen_sizes(row)[0]


def _boxes_of(value: Any) -> Iterator[Box]:
    """Take text, four numbers, a list of either, or objects with a key such as `bbox` or `bbox_2d`."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        yield from boxes_in(value)
    elif isinstance(value, Mapping):
        yield from _boxes_of([inner for key, inner in value.items() if re.search(r"box(es)?(_2d)?$", str(key))])
    elif isinstance(value, list) and len(value) == 4 and all(isinstance(one, int | float) for one in value):
        yield Box(*value)
    elif isinstance(value, list):
        yield from itertools.chain(*map(_boxes_of, value))
