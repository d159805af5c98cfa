"""Score held-out data with a run's starting and tuned models, or with any model. data.eval=FILE gives other data."""

import sys
from pathlib import Path

from forktune.data.errors import InputError
from forktune.engine.commands import parsing
from forktune.engine.commands.entrants import open_entrants
from forktune.engine.config import check_complete
from forktune.engine.store import evaluation_files
from forktune.engine.store.opening import (
    explaining_damage,
    make_ready,
    open_run,
    require_episode_code,
    require_reward_code,
)
from forktune.engine.store.saved_step import step_at

_READS = (
    "seed", "data", "loss", "corruption", "rewards", "rollout", "kl.estimator", "model.name", "model.reference",
    "model.dtype", "model.quantize", "train.batch_size", "train.micro_batch_tokens", "train.layout", "train.shard",
    "train.sequence_parallel",
    "eval_rewards", "train.eval_max_new_tokens", "train.eval_temperature", "tools", "environment", "teacher",
)  # fmt: skip


def main(arguments: parsing.Arguments = None) -> None:
    parser = parsing.parser("evaluate", __doc__, takes="model")
    parsing.add_trust_code(parser)
    parser.add_argument("--include-trained", action="store_true", help="also score trained rows, and give no verdict")
    parser.add_argument("--out", metavar="FILE", type=Path, help="a new .json file; default: RUN/evaluation.json")
    given = parser.parse_intermixed_args(arguments)
    if given.out:
        _check_is_new(given.out)
    if step_at(given.model) is None:
        if given.include_trained:
            raise InputError(f"--include-trained is for a run, which {given.model} is not. Remove it.")
        entrants, config = open_entrants([given.model], given.overrides, given.trust_code)
        from forktune.engine.commands.comparing import evaluate_model

        evaluate_model(entrants[0], config, given.out or Path(evaluation_files.FIRST))
        return
    saved, config = open_run(given.model, given.overrides, _READS)
    require_reward_code(saved, given.overrides, "rewards")
    require_episode_code(saved, given.overrides)
    check_complete(config, has_data=True, has_eval=True)
    make_ready(saved, config, given.trust_code, plugin_overrides=given.overrides)
    from forktune.engine.commands.evaluation import evaluate_run

    with explaining_damage(saved):
        evaluate_run(saved, config, given.include_trained, given.out)


def _check_is_new(out: Path) -> None:
    if out.suffix != ".json":
        raise InputError(f"--out {out}: name a file that ends in .json. Its rows go to a .jsonl file beside it.")
    taken = evaluation_files.taken(out)
    if taken:
        raise InputError(f"{taken} exists already. Name a new file, such as --out {evaluation_files.unused(out)}.")


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
