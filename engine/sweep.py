"""One run for each value of a config key, or for each combination of several, and their comparison. It resumes."""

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
        help="a dotted key and its values; may be repeated",
    )
    parser.add_argument(
        "--max-new-tokens", metavar="N", type=parsing.positive(int), default=128, help="of modpo's judged samples"
    )
    given = parser.parse_args(arguments)
    grid = {key: texts for key, *texts in given.over}
    has_override = any(re.match(r"[\w.]+=", text) for words in given.over for text in words)
    if len(grid) < len(given.over) or not all(grid.values()) or has_override:
        raise InputError("Write --over KEY VALUE VALUE ... once for each key, with any key=value overrides before it.")
    root, points = plan_sweep(given.config, given.overrides, grid)
    run_sweep(root, list(grid), points, given.max_new_tokens)


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
