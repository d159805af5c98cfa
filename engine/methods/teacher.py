"""A teacher's judgement of a student's tokens: their log-probs, or its whole distribution at each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forktune.data.shared_vocabulary import UNSHARED
from forktune.engine.distributed.micro_batches import final_states
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.run_models import FrozenModel
from forktune.engine.rollouts.teacher_view import TeacherView
from forktune.engine.rollouts.trajectory import Group, grouped, trajectories_of
from forktune.models.device import to_device
from forktune.models.scoring.plan import Distribution

_MARKED_TOKENS = 5
_NOTABLE_KL = 0.1  # nats


class Teacher:
    """Every rank calls its methods at the same time, each with its own groups. Those are the teacher's views."""

    def __init__(self, view: TeacherView, model: FrozenModel | None, temperature: float) -> None:
        """Without a model, it is behind `teacher.server`."""
        self.view = view
        self.model = model
        self.banned_ids = view.vocabulary.only_students
        self._distribution = Distribution(temperature, view.vocabulary.only_teachers)
        if model is None:
            from forktune.engine.rollouts.teacher_server import TeacherServer  # it needs an extra

            self._server = TeacherServer(str(view.settings.server), str(view.settings.name), view.renderer)
        self._head: Any = None

    def logprobs(self, views: Sequence[Group]) -> list[Tensor]:
        """Return each trajectory's, [its tokens], on the CPU."""
        forks = [group.fork for group in views]
        if self.model is None:
            return _by_trajectory(views, self._server.logprobs(forks))
        scores = self.model.score(forks, are_samples=True, distribution=self._distribution)
        return _by_trajectory(views, [one.logprobs[one.mask] for one in scores])

    def states(self, views: Sequence[Group]) -> list[Tensor]:
        """Return each trajectory's last hidden states, [its tokens, H], on the CPU. They stand for its logits."""
        model = self.model
        assert model is not None
        with model.backbone.as_frozen(model.location):
            if self._head is None:  # later, the weights may be sharded again, or be the student's own
                self._head = model.backbone.scorer.frozen_head(model.backbone.plan)
                vocabulary = self.view.vocabulary
                both = torch.tensor([vocabulary.teacher_ids, vocabulary.opening_ids])
                self._ids = to_device(both, model.backbone.scorer.device)  # [2, the student's V]
                self._has_same_ids = all(ids == list(range(vocabulary.teacher_size)) for ids in both.tolist())
            return _by_trajectory(views, final_states(model.batcher, model.backbone, [group.fork for group in views]))

    @torch.no_grad()
    def logits(self, states: Tensor, opens_turn: Tensor) -> Tensor:
        """From [N, H] and [N] to float32 logits in the order of the student's ids, [N, its V]."""
        logits = Distribution(self._distribution.temperature).apply(self._head(states))
        if self._has_same_ids:
            return logits
        ids = self._ids[opens_turn.long()]
        return logits.gather(-1, ids.clamp(min=0)).masked_fill_(ids == UNSHARED, -torch.inf)

    def add_logprobs(self, groups: Sequence[Group], processes: ProcessGroup) -> None:
        """For the student's own groups, which every rank has. Each rank scores those that it sampled."""
        groups = grouped(trajectories_of(groups))
        local = [(at, group) for at, group in enumerate(groups) if group.prompt.is_local]
        logprobs = iter(self.logprobs([self.view.of_samples(group) for _, group in local]))
        for at, own in processes.all_gather([(at, [next(logprobs).clone() for _ in group]) for at, group in local]):
            for trajectory, values in zip(groups[at], own, strict=True):
                trajectory.teacher_logprobs = values

    def disagreement(self, ids: list[int], kl: Tensor, preferred: list[int] | None = None) -> list[dict[str, Any]]:
        """Return an answer in pieces, of which the few tokens with the highest `kl` are each one, for the report."""
        text = self.view.student.text
        top = kl.topk(min(_MARKED_TOKENS, len(kl))).indices.tolist()
        pieces: list[dict[str, Any]] = []
        start = 0
        for at in sorted(at for at in top if kl[at] >= _NOTABLE_KL):
            marked = {"text": text(ids[at : at + 1], special=True), "kl": round(float(kl[at]), 2)}
            if preferred is not None and preferred[at] != ids[at]:
                marked["teacher"] = text(preferred[at : at + 1], special=True)
            pieces += [{"text": text(ids[start:at], special=True)}, marked]
            start = at + 1
        return [*pieces, {"text": text(ids[start:], special=True)}]


def _by_trajectory(views: Sequence[Group], by_fork: Sequence[Tensor]) -> list[Tensor]:
    return [own for group, values in zip(views, by_fork, strict=True) for own in values.split([*map(len, group)])]
