"""One run for each value of a config key, then sweep.json and a report that compare them. It resumes."""

import re
import sys

from forktune.data.errors import InputError
from forktune.engine.commands import parsing
from forktune.engine.commands.sweeping import plan_sweep, run_sweep


def main(arguments: parsing.Arguments = None) -> None:
    parser = parsing.parser("sweep", __doc__, takes="config")
    parser.add_argument(
        "--over",
        required=True,
        action="append",
        nargs="+",
        metavar=("KEY", "VALUE"),
        help="a dotted key and its values",
    )
    parser.add_argument(
        "--max-new-tokens", metavar="N", type=parsing.positive(int), default=128, help="of modpo's judged samples"
    )
    given = parser.parse_args(arguments)
    key, *texts = given.over[0]
    has_override = any(re.match(r"[\w.]+=", text) for text in given.over[0])
    if len(given.over) > 1 or not texts or has_override:
        raise InputError("Write one --over KEY VALUE VALUE ..., with any key=value overrides before it.")
    root, points = plan_sweep(given.config, given.overrides, key, texts)
    run_sweep(root, key, points, given.max_new_tokens)


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
