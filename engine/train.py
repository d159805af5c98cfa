"""Train from a YAML file or a bundled recipe. The same command again resumes an interrupted run."""

import sys

from forktune.engine import load_config, run
from forktune.engine.commands import parsing


def main(arguments: parsing.Arguments = None) -> None:
    given = parsing.parser("train", __doc__, takes="config").parse_args(arguments)
    run(load_config(given.config, given.overrides))


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
