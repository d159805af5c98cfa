"""Check a config and its data without loading weights: counts, lengths, the scored tokens, and memory."""

import sys

from forktune.engine import load_config
from forktune.engine.commands import parsing
from forktune.engine.config import check_complete, check_trainable


def main(arguments: parsing.Arguments = None) -> None:
    parser = parsing.parser("check", __doc__, takes="config")
    parser.add_argument("--devices", metavar="N", type=parsing.positive(int), help="estimate memory for N GPUs")
    parser.add_argument("--turn", metavar="TEXT", action="append", help="the model's next turn in the episode shown")
    given = parser.parse_intermixed_args(arguments)
    config = load_config(given.config, given.overrides)
    check_complete(config)
    check_trainable(config)
    from forktune.engine.commands.inspection import inspect_run

    inspect_run(config, given.devices, given.turn)


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
