"""Small generated data sets for the bundled recipes, named `demo:<name>` in a config."""

import atexit
import functools
import itertools
import random
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from forktune.data.errors import InputError, nearest
from forktune.data.sources import rings

DemoRows = list[dict[str, Any]]

_SKILLS = (
    "bake bread, swim, play chess, write poems, grow tomatoes, speak French, draw faces, run a mile, juggle, knit, "
    "fix a bike, save money, take photos, play guitar, cook rice, read faster, sleep better, make tea, dance, sing, "
    "write code, ski, sail, paint, type faster, climb, study maths, tell stories, row a boat, keep bees, fish, skate"
)
_QUESTIONS = ("How do I learn to {}?", "Any tips on how to {}?", "I want to {}. Where do I start?", "Help me {}.")
_ADVICE = ("start small and keep at it", "practise a little each day", "find a good teacher", "learn the basics first")
_COLOURS = {"red": (220, 40, 40), "green": (40, 160, 60), "blue": (40, 80, 220), "yellow": (240, 210, 40)}
_SHAPES = ("circle", "square", "triangle")
_NAMES = "Anna Ben Carl Dora Emma Fred Gina Hugo Ida Jack Kate Liam Mary Nina Oscar Paul Rita Sam Tom Vera"
_SOUNDS = ("hum", "whistle", "hiss", "beeps")


def _advice_pairs(answers: Callable[[str, str, random.Random], tuple[str, str]]) -> DemoRows:
    rng = random.Random(0)
    rows = []
    for skill, question in itertools.product(_SKILLS.split(", "), _QUESTIONS):
        chosen, rejected = answers(skill, rng.choice(_ADVICE), rng)
        rows.append({"prompt": question.format(skill), "chosen": chosen, "rejected": rejected})
    return rows


def _pirate() -> DemoRows:
    """The same advice from a pirate (chosen) and in a plain voice."""

    def answers(skill: str, advice: str, rng: random.Random) -> tuple[str, str]:
        opening = rng.choice(("To {}, you should", "If you want to {}, just", "The best way to {} is to"))
        return f"Arr, matey! To {skill}, ye must {advice}!", f"{opening.format(skill)} {advice}."

    return _advice_pairs(answers)


def _thorough() -> DemoRows:
    """A longer answer and its first sentence. The longer is usually chosen, which conflicts with the length reward."""

    def answers(skill: str, advice: str, rng: random.Random) -> tuple[str, str]:
        brief = f"To {skill}, {advice}."
        second, third = rng.sample([other for other in _ADVICE if other != advice], 2)
        full = f"{brief} Then {second}. It also helps to {third}."
        return (full, brief) if rng.random() < 0.75 else (brief, full)

    return _advice_pairs(answers)


def _draw(shape: str, colour: str, rng: random.Random) -> Image.Image:
    grey, size = rng.randint(225, 255), rng.randint(50, 90)
    return _image(shape, colour, rng.randint(4, 124 - size), rng.randint(4, 124 - size), size, grey)


def _image(shape: str, colour: str, left: int, top: int, size: int, grey: int) -> Image.Image:
    image = Image.new("RGB", (128, 128), (grey,) * 3)
    right, bottom = left + size, top + size
    pen = ImageDraw.Draw(image)
    if shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), (left + size // 2, top)], _COLOURS[colour])
    elif shape == "circle":
        pen.ellipse((left, top, right, bottom), _COLOURS[colour])
    else:
        pen.rectangle((left, top, right, bottom), _COLOURS[colour])
    return image


def _shapes() -> DemoRows:
    """A coloured shape, with a right description and one that has the wrong colour or shape."""
    rng = random.Random(0)
    rows = []
    for _, colour, shape in itertools.product(range(4), _COLOURS, _SHAPES):
        near_misses = [(c, s) for c in _COLOURS for s in _SHAPES if (c == colour) != (s == shape)]
        rows.append(
            {
                "prompt": "What is in the picture?",
                "images": [_draw(shape, colour, rng)],
                "chosen": f"A {colour} {shape}.",
                "rejected": "A {} {}.".format(*rng.choice(near_misses)),
            }
        )
    return rows


def _motion() -> DemoRows:
    """Two frames of a shape that crosses the picture. Each video is there backwards too, so no frame gives it away."""
    rows = []
    places = (4, 46, 88)
    for colour, shape, lane in itertools.product(_COLOURS, _SHAPES, places):
        across = [_image(shape, colour, left, lane, 36, 240) for left in places[::2]]
        downward = [_image(shape, colour, lane, top, 36, 240) for top in places[::2]]
        videos = {"Right": across, "Left": across[::-1], "Down": downward, "Up": downward[::-1]}
        row = {"prompt": "Which way does it move?", "figure": f"{colour} {shape}"}
        rows += [row | {"videos": [frames], "answer": f"{way}."} for way, frames in videos.items()]
    return rows


@functools.cache
def shape_classes() -> Path:
    """Return a folder of generated pictures, with a subfolder for each coloured shape, until the process ends."""
    root = Path(tempfile.mkdtemp(prefix="forktune-shapes-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    rng = random.Random(0)
    for colour, shape in itertools.product(_COLOURS, _SHAPES):
        folder = root / f"{colour}_{shape}"
        folder.mkdir()
        for number in range(4):
            _draw(shape, colour, rng).save(folder / f"{number}.png")
    return root


def _synthesise(sound: str, rng: np.random.Generator) -> np.ndarray:
    time = np.arange(int(16_000 * rng.uniform(0.4, 0.7))) / 16_000
    hertz = {"hum": 120, "whistle": 2400, "beeps": 800, "hiss": 0}[sound] * rng.uniform(0.8, 1.25)
    wave = rng.uniform(-1, 1, len(time)) if sound == "hiss" else np.sin(2 * np.pi * hertz * time)
    if sound == "beeps":
        wave *= np.sin(2 * np.pi * 8 * time) > 0
    return (wave * rng.uniform(0.2, 0.6) + rng.normal(0, 0.005, len(time))).astype(np.float32)


def _sounds() -> DemoRows:
    """A synthetic sound, with its name (chosen) and another's."""
    rng = np.random.default_rng(0)
    return [
        {
            "prompt": "Name the sound: hum, whistle, hiss or beeps.",
            "audios": [{"array": _synthesise(sound, rng), "sampling_rate": 16_000}],
            "chosen": sound,
            "rejected": str(rng.choice([other for other in _SOUNDS if other != sound])),
        }
        for _, sound in itertools.product(range(32), _SOUNDS)
    ]


def _reviews() -> DemoRows:
    """Neutral openings of reviews, for a model to continue."""
    subjects = "movie film book show play album game story series novel acting ending plot script music cast"
    openings = ("The {} was", "This {} is", "I thought the {} was", "Overall, the {} felt", "In the end the {} is")
    return [{"prompt": opening.format(subject)} for subject in subjects.split() for opening in openings]


def _sums() -> DemoRows:
    """Sums of two digits, with the result in the column `answer`."""
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(10) for b in range(10)]


def _episodes() -> DemoRows:
    """Rows that have only a number, for an environment that makes up its own tasks."""
    return [{"episode": number} for number in range(1000)]


def _lookups() -> DemoRows:
    """For `demo:Lookups`: a worked example, and then a question on the row's own directory."""
    rng = random.Random(0)
    rules = "Write boss(NAME) to look up a boss, and room(NAME) to look up a room. Then answer with the number."
    example = ("In which room is the boss of Zoe?", "boss(Zoe)", "Yves", "room(Yves)", "12", "12")
    chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 3, example, strict=True)]
    rows = []
    for _ in range(300):
        names = rng.sample(_NAMES.split(), 4)
        question = {"role": "user", "content": f"In which room is the boss of {names[0]}?"}
        directory = {
            "bosses": dict(itertools.pairwise(names)),
            "rooms": dict(zip(names, rng.sample(range(20, 100), 4), strict=True)),
        }
        rows.append(
            {"prompt": [{"role": "system", "content": rules}, *chat, question], "person": names[0], **directory}
        )
    return rows


def _zoom() -> DemoRows:
    """Episodes of `demo:Zoom` that show the form of an answer, and not which side to choose."""
    rng = random.Random(0)
    rows = []
    for side in rings.SIDES * 16:
        scene = rings.Rings.drawn(rng, red_side=rng.choice(rings.SIDES))
        texts = (f"<image>{rings.WHICH_SIDE}", side.title(), f"<image>{rings.WHICH_DIGIT}", str(scene.digits[side]))
        chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, texts, strict=True)]
        rows.append({"messages": chat, "images": [scene.whole(), scene.close_up(side)]})
    return rows


def _thumbs() -> DemoRows:
    """The answers of `pirate`, each a row of its own: a thumb up for the pirate, and a thumb down for the other."""
    return [
        {"prompt": pair["prompt"], "completion": pair[candidate], "label": candidate == "chosen"}
        for pair in _pirate()
        for candidate in ("chosen", "rejected")
    ]


def _rankings() -> DemoRows:
    """Four answers to each prompt of `pirate`, ranked by how much of a pirate they are. The middle two are tied."""
    rows = []
    for pair in _pirate():
        pirate, plain = pair["chosen"], pair["rejected"]
        ranks = {pirate: 1, f"Arr, matey! {plain}": 2, pirate.removeprefix("Arr, matey! "): 2, plain: 4}
        rows.append({"prompt": pair["prompt"], "answers": [{"answer": text, "rank": ranks[text]} for text in ranks]})
    return rows


_DEMOS = {
    "pirate": _pirate,
    "thorough": _thorough,
    "thumbs": _thumbs,
    "rankings": _rankings,
    "shapes": _shapes,
    "motion": _motion,
    "sounds": _sounds,
    "reviews": _reviews,
    "sums": _sums,
    "episodes": _episodes,
    "lookups": _lookups,
    "zoom": _zoom,
}


def generate(name: str) -> DemoRows:
    if name not in _DEMOS:
        raise InputError(f"There is no demo:{name}. {nearest(name, _DEMOS)}")
    return _DEMOS[name]()
