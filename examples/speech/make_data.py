"""Write a manifest of the Free Spoken Digit Dataset's first takes: python make_data.py RECORDINGS_FOLDER."""

import json
import sys
from pathlib import Path

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

with Path("speech.jsonl").open("w") as manifest:
    for clip in sorted(Path(sys.argv[1]).resolve().glob("*_0.wav")):
        digit, speaker, _ = clip.stem.split("_")
        print(json.dumps({"audio": str(clip), "sentence": WORDS[int(digit)], "speaker": speaker}), file=manifest)
