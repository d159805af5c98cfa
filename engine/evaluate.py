"""Score held-out data with a run's starting and tuned models. data.eval=FILE scores other data than the run's own."""

import sys
from typing import Any

from forktune.data.errors import InputError
from forktune.engine import console
from forktune.engine.commands import arguments as command
from forktune.engine.config import check_complete
from forktune.engine.runs.folder import open_finished

_READS = (
    "seed", "data", "loss", "corruption", "rewards", "rollout", "kl.estimator", "model.name", "model.reference",
    "model.dtype", "model.quantize", "train.batch_size", "train.micro_batch_tokens", "train.layout", "train.shard",
)  # fmt: skip


def main(arguments: command.Arguments = None) -> None:
    given = command.parser("evaluate", __doc__, takes="run").parse_args(arguments)
    folder, config = open_finished(given.run, given.overrides, _READS)
    content = folder.read("run.json")["content"]
    functions = content.get("list of reward functions from Python")
    if functions and not any(override.startswith("rewards=") for override in given.overrides):
        raise InputError(
            f"The run also had the reward functions {functions}, which are not in its config. Name all its rewards: "
            '"rewards=[{type: python, function: FILE.py:NAME}]".'
        )
    check_complete(config, has_data=True, has_eval=True)
    from forktune.engine import methods
    from forktune.engine.commands.finished_run import FinishedRun, Stage
    from forktune.engine.training.inputs import held_out_rows

    run = FinishedRun(folder, config.model_copy(update={"train": config.train.model_copy(update={"eval_samples": 0})}))
    rows = held_out_rows(config, run.encoder)
    if isinstance(config.data.eval, float) and rows.content != content["held-out data"]:
        raise InputError(
            "These data, seed and settings do not give the rows that the run held out, so it may have trained on them. "
            "Undo the change, or give other data with data.eval=FILE."
        )
    console.log.info("\n".join([*rows.report.lines(), f"Scoring {len(rows)} held-out rows."]))

    def measure(stage: Stage) -> dict[str, float]:
        method = methods.build(session := run.session(stage))
        session.choose_layouts(rows.representative())
        return {f"eval/{name}": value for name, value in method.evaluate(rows).items()}

    result: dict[str, Any] = {"start": measure("start"), "tuned": measure("tuned")}
    console.print_comparison(result["start"], result["tuned"])
    if run.cluster.is_main:
        folder.write(
            "evaluation.json",
            {"step": folder.read("summary.json").get("steps"), "data": rows.report.source, "rows": len(rows), **result},
        )
        console.log.info(f"Wrote {folder.path / 'evaluation.json'}.")


if __name__ == "__main__":
    sys.exit(command.exit_status(main))
