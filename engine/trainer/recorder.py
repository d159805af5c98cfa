"""What a training run writes and prints as it begins, after each step, and as it ends. Only rank 0 writes."""

import platform
from dataclasses import dataclass
from typing import Any, cast

from forktune.data.cache.dependencies import Digests, library_version
from forktune.data.log import log
from forktune.data.report import total_counts
from forktune.data.rows import Rows
from forktune.engine import console
from forktune.engine.config import Config
from forktune.engine.distributed.updater import Updater
from forktune.engine.inputs import choosing_rows, label_balance, trained_rows
from forktune.engine.inputs.splits import Inputs
from forktune.engine.methods.base import Result, SampleRecord
from forktune.engine.metrics import changes
from forktune.engine.reports.page import write_run_report
from forktune.engine.reports.samples import side_by_side, written_out
from forktune.engine.store import checkpoints, consent, divergence, outcome, provenance
from forktune.engine.store.best_step import BestStep, reported
from forktune.engine.store.folder import HELD_OUT_ROWS, RunFolder
from forktune.engine.store.saved_step import SavedStep, absolute_model_name
from forktune.engine.store.state import EarlyEnd, Origin, RunState, Summary
from forktune.engine.trainer import trackers
from forktune.engine.trainer.live import LiveView
from forktune.models.device import dtype_name, peak_memory_bytes
from forktune.models.io import saving

_LIBRARIES = ("forktune", "torch", "transformers", "accelerate", "peft", "datasets", "safetensors")
_SHOWN_ANSWERS = 3
_SHOWN_PROMPT_CHARACTERS = 200


@dataclass
class Recorder:
    """Every rank makes the same calls, since saving gathers weights from all of them."""

    config: Config
    folder: RunFolder
    inputs: Inputs
    updater: Updater
    choosing: Rows | None  # the held-out rows that `train.keep_best` goes by

    def __post_init__(self) -> None:
        self.policy, self.processes = self.updater.policy, self.updater.processes
        self.live = LiveView(self.config, self.folder)

    def begin(self, content: Digests, state: RunState, steps: int) -> bool:
        """Return whether the step that the run goes on from has yet to be evaluated and logged."""
        folder = self.folder
        steps_done = state.step
        changed = self._changed_code() if steps_done else []
        # A run that is now to end where it stopped needs that step's held-out metrics too.
        is_unlogged = bool(state.metrics) and (folder.last_logged_step < steps_done or steps_done == steps)
        self.processes.barrier()  # every rank has read the folder before one changes it
        if self.processes.is_main:
            divergence.discard_ruined_steps(folder, self.config.train, steps_done)
            record = {
                "content": content,
                "data": self.inputs.description(self.config),
                "code": consent.code_digests(self.config),
                "changed_code": changed,
                "rendering": self.inputs.rendering,
                "dtype": dtype_name(self.policy.scorer.dtype),
                "steps": steps,
                "origin": self._origin(),
            }
            folder.begin(self.config, record, (skip for rows in self.inputs.sources for skip in rows.skipped()))
            folder.write_keys(trained_rows.FILE, self.inputs.trained)
            if self.choosing is not None:
                choosing_rows.write(folder, self.choosing)
            consent.remember(None, self.config)  # for the checkpoints, should it never finish
            folder.update_record(not_finite_after_step=None)  # only now that config.yaml has any new rate
            logged_steps = steps_done - 1 if is_unlogged else steps_done
            folder.cut_logs(steps_done, logged_steps)
            if self.config.train.log_with:
                trackers.start(self.processes.accelerator, folder, self.config, logged_steps if steps_done else None)

        trained = sum(parameter.numel() for parameter in self.updater.parameters.values())
        held_out = f" ({len(self.inputs.held_out)} more held out)" if self.inputs.held_out else ""
        log.info(
            f"{self.config.method} on {len(self.inputs.train)} rows{held_out}: {steps} steps, {trained:,} trained "
            f"weights, learning rate {self.config.train.learning_rate:g}, {self.policy.plan.layout} layout, "
            f"{self.processes.size} × {self.processes.device.type}"
        )
        if self.choosing is not None:
            log.info(f"{len(self.choosing)} of the held-out rows choose the best step, and the others report on it.")
        return is_unlogged

    def _origin(self) -> Origin:
        model = self.config.model
        return {
            "start": absolute_model_name(model.name, self.folder),
            "reference": absolute_model_name(model.reference or model.name, self.folder),
            "chat_template": model.chat_template and self.inputs.renderer.template_source,  # its file may change
        }

    def _changed_code(self) -> list[str]:
        """Return the files that have changed since the run's first step."""
        changed = consent.changed_files(self.folder, self.config)
        if changed:
            log.warning(f"The code in {', '.join(changed)} has changed, so later metrics may not compare with earlier.")
        return sorted({*changed, *self.folder.record.changed_code})

    def log_samples(self, step: int, samples: list[SampleRecord]) -> None:
        if self.processes.is_main:
            self.folder.append("samples.jsonl", ({"step": step, **sample} for sample in samples))
            self.live.show_sample(step, samples)

    def log(self, step: int, result: Result) -> None:
        """Step 0 is the evaluation of the starting model."""
        if not self.processes.is_main:
            return
        self.log_samples(step, result.samples)
        self.folder.append(HELD_OUT_ROWS, ({"step": step, **record} for record in result.row_records))
        if step == 0:
            self.folder.update_record(eval_before=reported(result.metrics))
        else:
            self.folder.append("metrics.jsonl", [{"step": step, **result.metrics}])
        self.processes.accelerator.log(result.metrics, step=step)
        self.live.show_evaluation(step, result.metrics)
        self.live.renew_report()

    def finish(self, state: RunState, best: BestStep, early_end: EarlyEnd | None) -> dict[str, Any]:
        """Write final/, the report and the summary, and return the summary."""
        folder = self.folder
        self.processes.barrier()  # the last evaluation is in the logs, and the last checkpoint on disk
        step = self._go_back_to(best, state)
        result = outcome.of_step(folder, self.config, step)
        summary = self._summary(state) | {"eval_changes": changes.to_json(result.changes)}
        if self.config.train.keep_best:
            summary["best_step"] = step
        if self.choosing is not None:
            summary["rows_choosing"] = len(self.choosing)
        if early_end is not None:
            summary["ended_early"] = early_end
        weights = saving.gather_weights(self.policy, keep=self.processes.is_main)
        if self.processes.is_main:
            with folder.new_final() as draft:
                saving.save_model(self.policy, weights, draft, self.inputs.renderer.end_of_turn)
                self.inputs.renderer.processor.save_pretrained(draft)
                provenance.write(draft, self.config, folder.record.origin, self.inputs.rendering, step)
            folder.update_record(steps=state.step)
            consent.remember(SavedStep(folder, step, is_final=True), self.config)
            write_run_report(folder, cast(Summary, summary))
            folder.write("summary.json", summary)  # last, since it marks the run as finished
            self._print_results(state, step)
            console.print_findings(result.findings)
        done = "Done"
        if early_end is not None:
            done = f"Ended early by {early_end['by']}, at step {state.step} of {early_end['planned_steps']}"
        if not self.updater.has_had_gradient:  # in a run that is too short for that to stop it
            done = "No step had a gradient, so the model has learned nothing"
        log.info(f"{done}. The model is in {folder.final}; open {folder.path / 'report.html'} to see what changed.")
        self.processes.barrier()
        return summary

    def _go_back_to(self, best: BestStep, state: RunState) -> int:
        """Give the policy the best step's weights, and `state` its metrics. Return the step that they are now of."""
        if best.step is None:
            return state.step
        if best.step != state.step:
            checkpoint = checkpoints.intact(self.folder.checkpoints / f"step-{best.step}", self.processes)
            if checkpoint is None:
                log.warning(f"The checkpoint of the best step, {best.step}, is damaged, so final/ is the last step.")
                return state.step
            checkpoints.restore_weights(checkpoint, self.updater.parameters)
        state.eval_after = best.metrics
        log.info(f"final/ is step {best.step} of {state.step}, which had the best {best.key}.")
        if not best.improves_on(state.eval_before):
            log.warning(f"The best step has no better {best.key} than the starting model.")
        return best.step

    def _print_results(self, state: RunState, step: int) -> None:
        if self.inputs.held_out is not None:
            console.print_comparison(state.eval_before, state.eval_after)
        pairs = side_by_side(self.folder, _SHOWN_ANSWERS, step)
        if pairs:
            how = ", sampled" if self.config.spec.samples_responses else ""
            columns: dict[str, list[Any]] = {
                # A clip to transcribe has no prompt.
                "prompt": [pair.prompt[-_SHOWN_PROMPT_CHARACTERS:] or pair.place for pair in pairs],
                f"start{how}": [written_out(pair.before) if pair.before else None for pair in pairs],
                f"tuned{how}": [written_out(pair.after) if pair.after else None for pair in pairs],
            }
            filled = {name: cells for name, cells in columns.items() if cells[0] is not None}
            console.print_table([*filled], [*zip(*filled.values(), strict=True)], lines=True)

    def _summary(self, state: RunState) -> dict[str, Any]:
        summary = {"method": self.config.method, "steps": state.step, **self._data_counts()}
        peak_memory_mb = round(peak_memory_bytes(self.processes.device) / 2**20)
        return summary | {
            "output_dir": str(self.folder.path),
            "train_seconds": round(state.train_seconds, 3),
            "peak_memory_mb": self.processes.all_reduce_max(peak_memory_mb),
            "layout": self.policy.plan.layout,
            "device": self.processes.device.type,
            "processes": self.processes.size,
            "sharded": self.processes.sharded,
            "eval_before": state.eval_before,
            "eval_after": state.eval_after,
            "versions": {"python": platform.python_version(), **{name: library_version(name) for name in _LIBRARIES}},
        }

    def _data_counts(self) -> dict[str, Any]:
        train, held_out = self.inputs.train, self.inputs.held_out
        counts = total_counts(train.reports) | {"rows_held_out": len(held_out or ())}
        if len(train.files) > 1:
            counts["sources"] = _counts_by_source(train)
        if held_out is not None and held_out.reports != train.reports:
            counts["eval_data"] = total_counts(held_out.reports)
        if held_out is not None and len(held_out.files) > 1:
            counts["eval_sources"] = _counts_by_source(held_out)
        if self.config.spec.rows == "labelled":
            counts["labels"] = label_balance.counts(train)
        return counts


def _counts_by_source(rows: Rows) -> dict[str, Any]:
    """`rows` under each is how many it gives: to an epoch, with its repeats, or to the held-out metrics."""
    return {
        label: {"source": of_source.name, **of_source.report.counts(), "rows": len(of_source)}
        for label, of_source in rows.by_source().items()
    }
