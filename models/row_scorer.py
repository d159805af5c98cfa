"""`forktune.Scorer`: our reading, rendering and scoring, around a model that the user has loaded and trains."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from forktune.data.errors import BadRow, InputError, SkipRow, UnusedData
from forktune.data.example import Example, FrameSampling
from forktune.data.fork import Fork
from forktune.data.formats import templated
from forktune.data.formats.options import ReadOptions, TrainOn
from forktune.data.formats.reader import Reader
from forktune.data.rendering.options import RenderOptions
from forktune.data.sources.opening import RawRow, Source
from forktune.models import families
from forktune.models.attention import packed_attention
from forktune.models.io.processors import renderer_for_loaded
from forktune.models.scoring import scorer as scoring
from forktune.models.scoring.plan import ScoringPlan
from forktune.models.self_check.plan import checked_plan


class TokenScores(NamedTuple):
    """Each is [rows, answers, T], with an answer's scored tokens side by side and then zeros."""

    logprobs: Tensor
    mask: Tensor
    ids: Tensor
    logits: Tensor | None  # [rows, answers, T, V], on request


class Scorer:
    """Gives the summed log-prob of each answer of some rows, with gradients, and computes a row's prompt once.

    `model` is a transformers model, wrapped by peft and DDP or not, and `processor` its processor or tokenizer. The
    model's mode, adapters and precision are the caller's, as they are at each call.
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        *,
        train_on: TrainOn = "last",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        ignore: Sequence[str] = (),
        max_pixels: int | None = None,
        video: Mapping[str, Any] | None = None,
    ) -> None:
        if train_on not in ("last", "all"):
            raise InputError(f'Scorer: train_on is "last" or "all", not {train_on!r}.')
        self._wrapped = model
        self._model = _unwrapped(model)
        options = RenderOptions(dict(chat_template_kwargs or {}))
        self._renderer = renderer_for_loaded(self._model, processor, options)
        settings: dict[str, Any] = {
            "placeholders": self._renderer.placeholders,
            "max_pixels": max_pixels,
            "video": FrameSampling(**video or {}),
            "transcribes": self._renderer.transcribes,
            "template": templated.facts_of(self._renderer),
        }
        self._options = ReadOptions(
            "answers", ignore=list(ignore), train_on=train_on, takes_media_pairs=True, **settings
        )
        self._plans: dict[tuple[bool, bool], ScoringPlan] = {}

    def __call__(self, rows: Any) -> Tensor:
        """Return [rows, answers], in float32. A row's answers are in order from the best: chosen, and then rejected.

        `rows` is a list of dicts as in a data file, a `datasets.Dataset`, a pandas frame or a dict of columns.
        """
        return self.tokens(rows).logprobs.sum(-1)

    def tokens(self, rows: Any, *, logits: bool = False) -> TokenScores:
        """Return the same answers token by token. `logits` adds what a divergence takes, which needs much memory."""
        forks_by_row = [self._forks(place, example) for place, example in self._examples(rows)]
        counts = [1 + max(answer.candidate for fork in forks for answer in fork.answers) for forks in forks_by_row]
        for number, count in enumerate(counts, 1):
            if count != counts[0]:
                raise InputError(f"Row {number} has {count} answer(s), and row 1 has {counts[0]}. Score them apart.")

        # Each of the N scored tokens has a slot in [rows × answers]. An answer of several turns may span forks.
        scored = [
            (number * counts[0] + answer.candidate, token)
            for number, of_row in enumerate(forks_by_row)
            for fork in of_row
            for answer in fork.answers
            for token in answer.scored_ids
        ]
        forks = [fork for of_row in forks_by_row for fork in of_row]
        plan = self._plan(next((fork for fork in forks if fork.media), forks[0]))
        scorer = _BorrowedScorer(self._model, self._wrapped)
        slots, ids = torch.tensor(scored, device=scorer.device).unbind(1)
        all_logits = None
        with self._attending_by(plan):
            if logits:
                all_logits = scorer.final_states(forks, dataclasses.replace(plan, logits="scored")).float()  # [N, V]
                logprobs = -cross_entropy(all_logits, ids, reduction="none")
            else:
                scores = scorer(forks, plan)
                logprobs = scores.logprobs[scores.mask]

        lengths = slots.bincount().view(len(counts), counts[0], 1)
        mask = torch.arange(int(lengths.max()), device=scorer.device) < lengths  # [rows, answers, T]
        order = slots.argsort(stable=True)

        def padded(values: Tensor) -> Tensor:
            return values.new_zeros(*mask.shape, *values.shape[1:]).index_put((mask,), values[order])

        return TokenScores(padded(logprobs), mask, padded(ids), None if all_logits is None else padded(all_logits))

    def _examples(self, rows: Any) -> Iterator[tuple[str, Example]]:
        from_table = not isinstance(rows, Sequence)  # a table gives each object the keys of all the others, with null
        if hasattr(rows, "iterrows"):  # a pandas frame
            rows = _without_pandas_types(rows.to_dict("records"))
        elif isinstance(rows, Mapping):
            if not all(isinstance(column, list) for column in rows.values()):
                raise InputError("Scorer takes several rows. For a single one, call scorer([row]).")
            rows = [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]
        raw = [RawRow(f"Row {number}", row, Path(), from_table) for number, row in enumerate(rows, 1)]
        if not raw:
            raise InputError("Scorer was given no rows.")
        try:
            outcomes = list(Reader(self._options).read(Source("rows", "", lambda _: iter(raw), lambda _: len(raw))))
        except UnusedData as error:
            raise InputError(f"{error} In place of that setting, Scorer takes ignore={error.names}.") from None
        for (place,), result, _ in outcomes:
            if not isinstance(result, Example):
                raise InputError(f"{place}: {result}")
            yield place, result

    def _forks(self, place: str, example: Example) -> list[Fork]:
        try:
            forks, was_cut = self._renderer.render(example, is_sampled=False)
        except (BadRow, SkipRow) as problem:
            raise InputError(f"{place}: {problem}") from None
        if was_cut:
            raise InputError(f"{place} is longer than the model's {self._renderer.max_length} tokens. Shorten it.")
        return forks

    def _plan(self, fork: Fork) -> ScoringPlan:
        """Make the start-up checks at the first call, and again at the first with media."""
        # The model's own checkpointing runs its blocks again in the backward pass, when our attention is gone.
        is_checkpointed = self._model.is_activation_checkpointing
        key = (bool(fork.media), is_checkpointed)
        if key not in self._plans:
            layout = "padded" if is_checkpointed else "auto"
            with _without_dropout(self._model), torch.inference_mode(False):
                scorer = _BorrowedScorer(self._model, self._model)
                try:
                    self._plans[key], _ = checked_plan(scorer, ScoringPlan(), fork.with_answers([]), layout)
                finally:
                    packed_attention.uninstall(self._model)
        return self._plans[key]

    @contextlib.contextmanager
    def _attending_by(self, plan: ScoringPlan) -> Iterator[None]:
        if plan.shared:
            packed_attention.install(self._model)
        try:
            yield
        finally:
            packed_attention.uninstall(self._model)


class _BorrowedScorer(scoring.ScoringModel):
    """It enters the model through the user's wrappers, and under the user's own autocast."""

    def __init__(self, model: Any, wrapped: Any) -> None:
        embeddings = model.get_input_embeddings().weight
        device = embeddings.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else embeddings.dtype
        super().__init__(model, device, dtype)
        self.wrapped = wrapped

    def enter_model(self, **arguments: Any) -> Any:
        return self.wrapped(**arguments)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


def _without_pandas_types(value: Any, in_array: bool = False) -> Any:
    """A frame has arrays for lists, and NaN for what is missing. In its arrays, integers may have become floats."""
    if isinstance(value, dict):
        return {key: _without_pandas_types(item, in_array) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return value.tolist()
    if isinstance(value, list | np.ndarray):
        return [_without_pandas_types(item, in_array or isinstance(value, np.ndarray)) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    return int(value) if in_array and isinstance(value, float) and value.is_integer() else value


def _unwrapped(model: Any) -> Any:
    if isinstance(model, DistributedDataParallel):
        model = model.module
    if isinstance(model, peft.PeftModel):
        if model.active_peft_config.is_prompt_learning:
            raise InputError("Scorer cannot place the tokens of prompt or prefix tuning. Use LoRA, or the like.")
        model = model.get_base_model()
    if not hasattr(model, "generate") or model.get_output_embeddings() is None or families.is_unsupported(model.config):
        raise InputError(f"Scorer needs a causal language model of transformers, not a {type(model).__name__}.")
    return model


@contextlib.contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
