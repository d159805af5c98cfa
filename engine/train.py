"""Train from a YAML file or a bundled recipe. The same command again resumes an interrupted run."""

import sys

from forktune.engine import load_config, run
from forktune.engine.commands import arguments as command


def main(arguments: command.Arguments = None) -> None:
    given = command.parser("train", __doc__, takes="config").parse_args(arguments)
    run(load_config(given.config, given.overrides))


if __name__ == "__main__":
    sys.exit(command.exit_status(main))
