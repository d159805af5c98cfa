"""The training loop, for every method."""

import contextlib
import importlib.metadata
import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from forktune.data.batching import one_ahead, random_stream, step_rows
from forktune.data.errors import InputError
from forktune.data.storage import file_digest
from forktune.engine import console, methods
from forktune.engine.config import Config, plugins
from forktune.engine.config.rules import plugin_files
from forktune.engine.console import log
from forktune.engine.errors import AlreadyFinished, Stopped
from forktune.engine.methods.base import Metrics
from forktune.engine.methods.loss_binding import BoundLoss
from forktune.engine.report.page import write_run_report
from forktune.engine.report.samples import side_by_side
from forktune.engine.runs import checkpoints, provenance
from forktune.engine.runs.folder import RunFolder
from forktune.engine.runs.interruptions import StopRequest, explaining_a_full_disk
from forktune.engine.training.distributed import Cluster
from forktune.engine.training.inputs import Inputs, load_inputs
from forktune.engine.training.model_set import Session
from forktune.engine.training.updater import learning_rate

_SECONDS_BETWEEN_SAVES = 600
_LIBRARIES = ("forktune", "torch", "transformers", "accelerate", "peft", "datasets", "safetensors")


@dataclass
class Progress:
    """The loop's part of a checkpoint."""

    step: int = 0
    train_seconds: float = 0.0
    eval_before: Metrics = field(default_factory=dict)
    eval_after: Metrics = field(default_factory=dict)


def train(
    config: Config, train_data: Any, eval_data: Any, reward_functions: Sequence[Callable[..., Any]]
) -> dict[str, Any]:
    folder = RunFolder(str(config.output_dir))
    cluster = Cluster(config.train.shard, config.train.log_with, str(folder.path))
    with folder.locked() if cluster.is_main else contextlib.nullcontext(), explaining_a_full_disk():
        folder.check_config(config)
        if config.loss.name is not None:
            BoundLoss(config)  # a mistake in the user's loss should show before the data and weights load
        inputs = load_inputs(config, train_data, eval_data, bool(reward_functions))
        for rows in inputs.sources:
            log.info("\n".join(rows.report.lines()))
        try:
            return Run(config, cluster, folder, inputs, reward_functions).train()
        finally:
            cluster.accelerator.free_memory()
            for tracker in cluster.accelerator.trackers:
                tracker.finish()


class Run:
    def __init__(
        self, config: Config, cluster: Cluster, folder: RunFolder, inputs: Inputs, reward_functions: Sequence[Any]
    ) -> None:
        self.config, self.cluster, self.folder, self.inputs = config, cluster, folder, inputs
        self.steps = config.train.steps or config.train.epochs * math.ceil(len(inputs.train) / config.train.batch_size)
        held_out = inputs.held_out
        self.content = {"training data": inputs.train.content, "held-out data": held_out.content if held_out else None}
        self.content["list of reward functions from Python"] = ", ".join(map(plugins.name_of, reward_functions)) or None
        folder.check_content(self.content)
        saved = self._checkpoint_to_resume()
        self.session = Session(config, cluster, inputs.checkpoint, inputs.encoder, trains=True)
        self.content["starting model"] = inputs.checkpoint.fingerprint()
        folder.check_content(self.content)
        self.method = methods.build(self.session, reward_functions)
        self.progress = Progress(**{name: saved[1][name] for name in vars(Progress())}) if saved else Progress()
        self.progress.train_seconds += inputs.seconds
        with self._timed():
            self.session.choose_layouts(inputs.train.representative())
            updater = self.session.updater
        if saved:
            checkpoints.restore(saved[0], updater)
            self.method.restore(saved[1]["method"])
            log.info(f"Resuming from step {self.progress.step}.")

    def train(self) -> dict[str, Any]:
        settings, progress, first = self.config.train, self.progress, self.progress.step + 1
        self._begin()
        if first == 1:
            progress.eval_before = self._evaluate()
            self._log(0, progress.eval_before)
        batches = one_ahead(self._load, range(first, self.steps + 1))
        last_save = time.monotonic()
        with StopRequest(self.cluster.size == 1) as stop, console.progress(first - 1, self.steps) as show:
            for step in range(first, self.steps + 1):
                with self._timed():
                    metrics = self._step(next(batches), step)
                if step == self.steps or (settings.eval_every and step % settings.eval_every == 0):
                    progress.eval_after = self._evaluate()
                    metrics |= progress.eval_after
                progress.step = step
                self._log(step, metrics)
                show(step, "  ".join(f"{key} {metrics[key]:.4f}" for key in ("loss", "reward/mean") if key in metrics))

                stop_signal = self.cluster.most(stop.signal_number)
                if settings.save_every == "auto":
                    due = self.cluster.on_any_rank(time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES)
                else:
                    due = step % settings.save_every == 0
                if due or stop_signal or step == self.steps:
                    self._save()
                    last_save = time.monotonic()
                if stop_signal and step < self.steps:
                    raise Stopped(stop_signal, f"Stopped and saved at step {step}. The same command resumes.")
            return self._finish()

    def _load(self, step: int) -> Any:
        rows, config = self.inputs.train, self.config
        epoch, positions = step_rows(step, len(rows), config.train.batch_size, config.data.shuffle, config.seed)
        return self.method.load([rows[position] for position in positions], epoch)

    def _step(self, batch: Any, step: int) -> Metrics:
        rate = learning_rate(self.config.train, step, self.steps)
        self.session.updater.set_learning_rate(rate)
        # Only LoRA's dropout, and perhaps a user's reward, draw from torch's global stream.
        torch.manual_seed(random_stream(self.config.seed, "dropout", step, self.cluster.rank).integers(2**63))
        metrics = self.method.step(batch, step)
        self.session.end_batch()
        return {"loss": metrics["loss"], **metrics, "learning_rate": rate}

    def _evaluate(self) -> Metrics:
        if self.inputs.held_out is None:
            return {}
        return {f"eval/{name}": value for name, value in self.method.evaluate(self.inputs.held_out).items()}

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.cluster.synchronize()
        self.progress.train_seconds += time.perf_counter() - started

    def _checkpoint_to_resume(self) -> tuple[Any, dict[str, Any]] | None:
        path, finished = self.folder.path, self.folder.read("summary.json").get("steps", 0)
        if finished == self.steps:
            raise AlreadyFinished(
                f"{path} holds this run, finished after {finished} steps. "
                "Raise train.steps or train.epochs to go on, or choose a new output_dir."
            )
        saved = checkpoints.latest(self.folder.checkpoints)
        if (reached := max(finished, saved[1]["step"] if saved else 0)) > self.steps:
            raise InputError(f"{path} is at step {reached}, past the {self.steps} asked for. Choose a new output_dir.")
        if finished and not saved:
            raise InputError(f"{path} has no checkpoint to go on from. Start a new run with model.name={path}/final.")
        return saved

    def _begin(self) -> None:
        code = {str(path): file_digest(path) for path in plugin_files(self.config)}
        self._warn_of_doubts(code)
        self.cluster.accelerator.wait_for_everyone()  # every rank has read the folder before one changes it
        if self.cluster.is_main:
            skipped = (skip for rows in self.inputs.sources for skip in rows.skipped())
            data = [line for rows in self.inputs.sources for line in rows.report.lines()]
            description = {"content": self.content, "data": data, "code": code}
            self.folder.begin(self.config, description, skipped, self.progress.step)
        if self.config.train.log_with:
            forget_later_steps = {"tensorboard": {"purge_step": self.progress.step + 1}} if self.progress.step else {}
            self.cluster.accelerator.init_trackers(self.folder.path.name, init_kwargs=forget_later_steps)
        trained = sum(parameter.numel() for parameter in self.session.updater.parameters.values())
        held_out = f" ({len(self.inputs.held_out)} more held out)" if self.inputs.held_out else ""
        log.info(
            f"{self.config.method} on {len(self.inputs.train)} rows{held_out}: {self.steps} steps, {trained:,} trained "
            f"weights, learning rate {self.config.train.learning_rate:g}, {self._layout} layout, "
            f"{self.cluster.size} × {self.cluster.device.type}"
        )

    def _warn_of_doubts(self, code: dict[str, str]) -> None:
        if self.progress.step and self.folder.read("run.json").get("code", code) != code:
            log.warning(f"The code in {', '.join(code)} has changed, so later figures may not compare with earlier.")
        if self.config.train.warmup_steps > self.steps:
            log.warning(f"train.warmup_steps is more than the run's {self.steps} steps, so the rate never peaks.")
        if overlap := self.inputs.held_out_but_trained:
            log.warning(f"{overlap} held-out row(s) have a prompt that is also trained on, which flatters the figures.")

    def _log(self, step: int, metrics: Metrics) -> None:
        if self.cluster.is_main:
            self.folder.append("samples.jsonl", ({"step": step, **sample} for sample in self.session.samples))
            if step:
                self.folder.append("metrics.jsonl", [{"step": step, **metrics}])
            else:
                self.folder.describe(eval_before=metrics)
            self.cluster.accelerator.log(metrics, step=step)
        self.session.samples.clear()

    def _save(self) -> None:
        if self.cluster.is_main:
            self.folder.flush_logs()
        state = {**vars(self.progress), "method": self.method.state()}
        checkpoints.save(self.folder.checkpoints, self.session.updater, state, self.config.train.keep_checkpoints)

    def _finish(self) -> dict[str, Any]:
        summary, policy = self._summary(), self.session.policy
        weights = policy.weights_to_save(keep=self.cluster.is_main)
        if self.cluster.is_main:
            with self.folder.new_final() as draft:
                policy.save(draft, weights)
                self.inputs.encoder.processor.save_pretrained(draft)
                provenance.write(draft, self.config)
            write_run_report(self.folder, summary)
            self.folder.write("summary.json", summary)  # last, since it marks the run as finished
            if self.inputs.held_out is not None:
                console.print_comparison(self.progress.eval_before, self.progress.eval_after)
            if shown := [(pair.prompt[-200:], pair.before, pair.after) for pair in side_by_side(self.folder, 3)]:
                console.print_table(("prompt", "start", "tuned"), shown, lines=True)
        log.info(
            f"Done. The model is in {self.folder.final}; open {self.folder.path / 'report.html'} to see what changed."
        )
        self.cluster.accelerator.wait_for_everyone()
        return summary

    @property
    def _layout(self) -> str:
        return "shared" if self.session.policy.scorer.shared else "padded"

    def _summary(self) -> dict[str, Any]:
        counts = [rows.report.counts() for rows in self.inputs.sources]
        return {
            "method": self.config.method,
            "steps": self.progress.step,
            **counts[0],
            "rows_held_out": len(self.inputs.held_out or ()),
            **({"eval_data": counts[1]} if len(counts) > 1 else {}),
            "train_seconds": round(self.progress.train_seconds, 3),
            "peak_memory_mb": self.cluster.peak_memory_mb(),
            "layout": self._layout,
            "device": self.cluster.device.type,
            "processes": self.cluster.size,
            "sharded": self.cluster.sharded,
            "eval_before": self.progress.eval_before,
            "eval_after": self.progress.eval_after,
            "versions": {"python": platform.python_version(), **{name: _version(name) for name in _LIBRARIES}},
        }


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)
