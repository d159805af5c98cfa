"""Draw shapes, and write a pair of a right and a wrong description for each."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow")
draws = random.Random(0)

Path("images").mkdir(exist_ok=True)
with Path("pairs.jsonl").open("w") as pairs:
    for number in range(32):
        colour, wrong = draws.sample(COLOURS, 2)
        shape = draws.choice(("circle", "square"))
        image, left, top = Image.new("RGB", (128, 128), "white"), draws.randrange(60), draws.randrange(60)
        pen = ImageDraw.Draw(image)
        (pen.ellipse if shape == "circle" else pen.rectangle)([left, top, left + 64, top + 64], fill=colour)
        image.save(f"images/{number}.png")
        row = {"prompt": "What do you see?", "images": [f"images/{number}.png"], "truth": f"{colour} {shape}"}
        print(json.dumps(row | {"chosen": f"A {colour} {shape}.", "rejected": f"A {wrong} {shape}."}), file=pairs)
