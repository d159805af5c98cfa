"""How many right answers to GSM8K the math reward pays, in each form, and how many that are off by one."""

import argparse
import json
from collections import Counter
from pathlib import Path

from forktune.engine.rewards.math import is_right, parse_answer

# Each follows the problem's own working, which is full of other numbers.
_FORMS = {
    "#### N": "#### {}",
    "\\boxed{N}": "The result is \\boxed{{{}}}.",
    "at the end of a sentence": "So the total is {}.",
    "within a sentence": "Therefore it comes to ${} in all.",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.math_reward", description=__doc__)
    parser.add_argument("file", type=Path, help="GSM8K's test.jsonl, or a part of it")
    lines = parser.parse_args().file.read_text(encoding="utf-8").splitlines()
    paid: Counter[tuple[str, bool]] = Counter()
    for line in lines:
        solution = json.loads(line)["answer"]
        working, _, written = solution.rpartition("#### ")
        number = int(written.replace(",", ""))
        answer = parse_answer(solution)
        for name, form in _FORMS.items():
            for given in (written, number - 1, number + 1):
                paid[name, given == written] += is_right(working + form.format(given), answer)
    for name in _FORMS:
        print(f"{name}: {paid[name, True]} of {len(lines)} right, {paid[name, False]} of {2 * len(lines)} off by one")


if __name__ == "__main__":
    main()
