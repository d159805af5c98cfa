"""What a person can watch while a run goes on: the step's line, each evaluation, a sample, and the report."""

import math
import textwrap
import time
from dataclasses import dataclass, field

from forktune.data.errors import first_line
from forktune.data.log import WarnOnce, log
from forktune.engine.config import Config
from forktune.engine.config.reward_schema import RESERVED_LABELS
from forktune.engine.methods.base import SampleRecord
from forktune.engine.metrics.definitions import TEXT_LOSS, Metrics, describe, format_value, generated, trained_for
from forktune.engine.reports.page import write_run_report
from forktune.engine.reports.samples import written_out
from forktune.engine.store.folder import RunFolder

_SECONDS_BETWEEN_SAMPLES = 60.0
_SECONDS_BETWEEN_REPORTS = 20.0
_TIME_SHARE_OF_REPORTS = 0.02  # a long run's logs take a while to read
_SHOWN_CHARACTERS = 400


def headline(metrics: Metrics, tokens_a_second: float) -> str:
    """A policy's loss is about 0 whatever it has learned, so its rewards stand in that place."""
    labels = [key.removeprefix("reward/") for key in metrics if key.startswith("reward/")]
    labels = [label for label in labels if label not in RESERVED_LABELS and "/" not in label]
    if "reward/mean" in metrics:
        each = ", ".join(f"{label} {metrics[f'reward/{label}']:.3g}" for label in labels)
        parts = [f"reward {metrics['reward/mean']:.3g} ({each})"]
    else:
        parts = [f"loss {metrics['loss']:.4f}"]
    if "rewards/accuracies" in metrics:
        parts.append(f"accuracy {metrics['rewards/accuracies']:.0%}")
    if "response/length" in metrics:
        parts += [f"length {metrics['response/length']:.0f}", f"cut {1 - metrics['response/finished']:.0%}"]
    return "  ".join([*parts, f"{tokens_a_second:,.0f} tokens/s"])


@dataclass
class LiveView:
    """Only rank 0 uses it."""

    config: Config
    folder: RunFolder
    _sample_due: float = -math.inf
    _report_due: float = field(default_factory=lambda: time.monotonic() + _SECONDS_BETWEEN_REPORTS)
    _warn_once: WarnOnce = field(default_factory=WarnOnce)

    def show_sample(self, step: int, samples: list[SampleRecord]) -> None:
        if not (step and samples) or time.monotonic() < self._sample_due:
            return
        self._sample_due = time.monotonic() + _SECONDS_BETWEEN_SAMPLES
        sample = samples[0]  # and not the best, which would flatter the run
        answer = written_out(sample)
        if len(answer) > _SHOWN_CHARACTERS:
            answer = f"{answer[: _SHOWN_CHARACTERS // 2]} … {answer[-_SHOWN_CHARACTERS // 2 :]}"
        prompt = textwrap.indent(sample["prompt"][-_SHOWN_CHARACTERS // 2 :], "  > ")
        log.info(f"A sample of step {step}:\n{prompt}\n{textwrap.indent(answer, '  ')}")

    def show_evaluation(self, step: int, metrics: Metrics) -> None:
        others = [key for key in metrics if key.startswith("eval/corpus/") or key == TEXT_LOSS]
        shown = {key: metrics[key] for key in generated(metrics) + trained_for(metrics) + others}
        if shown:
            parts = (f"{key} {format_value(value, describe(key, self.config))}" for key, value in shown.items())
            log.info(f"Held out at step {step}: {', '.join(parts)}")

    def renew_report(self, now: bool = False) -> None:
        started = time.monotonic()
        if started < self._report_due and not now:
            return
        try:
            write_run_report(self.folder, self.folder.summary)
        except Exception as error:  # the run matters more than its page
            self._warn_once("report", f"report.html is out of date, as it could not be written: {first_line(error)}")
        seconds = time.monotonic() - started
        self._report_due = started + max(_SECONDS_BETWEEN_REPORTS, seconds / _TIME_SHARE_OF_REPORTS)
