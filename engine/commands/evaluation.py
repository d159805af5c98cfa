"""What `evaluate` does: the run's own held-out figures, for its starting and its tuned model."""

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.engine import console
from forktune.engine.commands.finished_run import FinishedRun, Stage
from forktune.engine.config import Config
from forktune.engine.methods.base import build_method
from forktune.engine.runs.folder import HELD_OUT_DATA, RunFolder
from forktune.engine.training.inputs import held_out_rows
from forktune.engine.training.metrics import Metrics, as_held_out
from forktune.engine.training.user_code import load_user_code


def evaluate_run(folder: RunFolder, config: Config) -> None:
    config = config.updated("train", eval_samples=0)
    run = FinishedRun(folder, config)
    user_code = load_user_code(config)
    rows = held_out_rows(config, run.renderer)
    user_code.check_columns(rows)
    if isinstance(config.data.eval, float) and rows.content != folder.content()[HELD_OUT_DATA]:
        raise InputError(
            "These data, seed and settings do not give the rows that the run held out, so it may have trained on them. "
            "Undo the change, or give other data with data.eval=FILE."
        )
    log.info(
        "\n".join(
            [*(line for report in rows.reports for line in report.lines()), f"Scoring {len(rows)} held-out rows."]
        )
    )

    def measure(stage: Stage) -> Metrics:
        models = run.load(stage, rows, user_code)
        steps = folder.final_step or 0
        models.rewards.state.move_to(0 if stage == "start" else steps, steps)
        method = build_method(config, models, user_code)
        return as_held_out(method.evaluate(rows).metrics)

    start = measure("start")
    tuned = measure("tuned")
    console.print_comparison(start, tuned)
    if run.cluster.is_main:
        described = {"step": folder.final_step, "data": rows.name, "rows": len(rows)}
        folder.write("evaluation.json", described | {"start": start, "tuned": tuned})
        log.info(f"Wrote {folder.path / 'evaluation.json'}.")
