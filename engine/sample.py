"""Sample answers from any model, score them, and write rows that train reads. The same command again resumes."""

import sys
from pathlib import Path

from forktune.data.errors import InputError
from forktune.engine.commands import parsing
from forktune.engine.config.for_sampling import load_for_sampling
from forktune.engine.config.rules import check_plugins_exist
from forktune.engine.store.inherited import with_inherited_settings
from forktune.engine.store.own_settings import read_config


def main(arguments: parsing.Arguments = None) -> None:
    parser = parsing.parser("sample", __doc__)
    parser.add_argument("config", help="a YAML file or a bundled recipe, of any method")
    parser.add_argument("out", type=Path, help="a new JSONL file")
    parsing.add_overrides(parser)
    parser.add_argument(
        "--keep",
        choices=("all", "best", "pairs"),
        default="all",
        help="of each prompt's answers: all (the default), the best, or the best and the worst",
    )
    parser.add_argument("--include-cut", action="store_true", help="keep answers that hit the token limit")
    parser.add_argument("--greedy", action="store_true", help="one answer for each prompt, of the likeliest tokens")
    given = parser.parse_intermixed_args(arguments)
    if given.out.suffix != ".jsonl":
        raise InputError(f"{given.out}: the rows are written as JSON lines. Give a name that ends in .jsonl.")
    config = with_inherited_settings(load_for_sampling(read_config(given.config), given.overrides))
    if config.data.train is None:
        raise InputError("data.train is missing. Set it to the prompts: a file, a folder, a hub id or demo:<name>.")
    if given.keep != "all" and not (config.rewards or config.environment):
        raise InputError(f"--keep {given.keep} needs rewards to rank the answers by. Set rewards, or use --keep all.")
    if given.greedy:
        drawn = [
            one for one in given.overrides if one.startswith(("rollout.temperature=", "rollout.samples_per_prompt="))
        ]
        for setting in drawn + ["--keep pairs"] * (given.keep == "pairs"):
            raise InputError(f"--greedy gives one answer for each prompt, always the same. Remove it, or {setting}.")
        config = config.model_copy(update={"rollout": config.rollout.model_copy(update={"samples_per_prompt": 1})})
    if given.keep == "pairs" and config.rollout.samples_per_prompt < 2:
        raise InputError("--keep pairs needs two answers to a prompt. Raise rollout.samples_per_prompt.")
    check_plugins_exist(config)
    from forktune.engine.commands.sampling import sample_to_file

    sample_to_file(config, given.out, given.keep, given.include_cut, given.greedy)


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
