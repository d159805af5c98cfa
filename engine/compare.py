"""Score runs or models on the same held-out rows, each against the first. The first run's config gives the rows."""

import os
import re
import sys
from pathlib import Path

from forktune.data.errors import InputError
from forktune.data.storage import is_absent_or_empty, numbered
from forktune.engine.commands import parsing
from forktune.engine.commands.entrants import open_entrants


def main(arguments: parsing.Arguments = None) -> None:
    parser = parsing.parser("compare", __doc__)
    parser.add_argument("names", nargs="+", metavar="MODEL", help=f"{parsing.MODEL_HELP}; then any key=value")
    parser.add_argument("--out", metavar="FOLDER", type=Path, help="a new or empty folder; default: runs/comparison")
    parsing.add_trust_code(parser)
    given = parser.parse_intermixed_args(arguments)
    # A sweep's runs have names such as beta=0.1.
    overrides = [text for text in given.names if re.match(r"[\w.]+=", text) and not _is_folder(text)]
    names = [text for text in given.names if text not in overrides]
    if len(names) < 2:
        raise InputError("Name two or more runs or models. To score one, use `forktune evaluate`.")
    out = given.out or next(filter(is_absent_or_empty, numbered(Path("runs/comparison"))))
    if not is_absent_or_empty(out):
        raise InputError(f"{out} exists already and is not an empty folder. Name a new one.")
    entrants, config = open_entrants(names, overrides, given.trust_code)
    from forktune.engine.commands.comparing import compare_models

    compare_models(entrants, config, out)


def _is_folder(text: str) -> bool:
    return os.path.isdir(text)  # noqa: PTH112 (a Path raises at a text that is too long for a name)


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
