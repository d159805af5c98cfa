"""Sampling responses and scoring them: the half of a step that PPO and GRPO share with evaluation."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from forktune.data.batching import random_stream
from forktune.data.example import Row
from forktune.data.fork import Fork
from forktune.engine.rewards import Responses, Rewards
from forktune.engine.training.model_set import Session


class Prompts:
    """A step's rows. A prompt's media are decoded when this rank first needs them, and then kept for the step."""

    def __init__(self, session: Session, rows: list[Row]) -> None:
        self.rows, self._encoder = rows, session.encoder
        self.mine = session.cluster.share([len(row.prompt_ids) for row in rows])
        self._forks = {index: self._encoder.fork(rows[index]) for index in self.mine}

    def __getitem__(self, index: int) -> Fork:
        if index not in self._forks:
            self._forks[index] = self._encoder.fork(self.rows[index])
        return self._forks[index]


@dataclass(frozen=True)
class Rollout:
    """A whole step's responses, the same on every rank, on the CPU. Response r answers prompt r // samples."""

    prompts: Prompts
    samples: int
    answers: list[list[int]]
    mask: Tensor  # [responses, T], like the next four
    logps: Tensor
    ref_logps: Tensor
    values: Tensor
    entropy: Tensor
    scores: Tensor  # [responses, rewards], before their scales

    def __len__(self) -> int:
        return len(self.answers)


def fitting_groups(prompt: Fork, answers: Sequence[list[int]], budget: int) -> list[range]:
    """Split a prompt's answers into as few forks as the token budget allows."""
    size = max(1, (budget - len(prompt.prompt)) // max(map(len, answers)))
    return [range(start, min(start + size, len(answers))) for start in range(0, len(answers), size)]


class Collector:
    def __init__(self, session: Session, rewards: Rewards) -> None:
        self.session, self.rewards, self.settings = session, rewards, session.config.rollout
        self.reference = session.reference()

    def collect(self, prompts: Prompts, step: int) -> Rollout:
        """Sample and score. Step 0 stands for evaluation, which draws the same numbers every time."""
        session, rows, samples = self.session, prompts.rows, self.settings.samples_per_prompt
        policy = session.policy.scorer
        shape = (samples, self.settings.max_new_tokens)
        draws = [random_stream(session.config.seed, "sample", step, rows[i].index).random(shape) for i in prompts.mine]
        with self.distribution():
            forks = session.sample([prompts[index] for index in prompts.mine], draws)
            # Scored again instead of taken from the sampler, so that old, new and reference log-probs round alike.
            pieces = [
                fork.with_answers(fork.answers[index] for index in group)
                for fork in forks
                for group in fitting_groups(fork, fork.answers, session.passes.budget)
            ]
            own, reference = session.passes.score(policy, pieces, entropy=True), self.reference.score(pieces)
        responses = [
            Responses(rows[index], [session.response_text(ids) for ids in fork.answers], list(map(len, fork.answers)))
            for index, fork in zip(prompts.mine, forks, strict=True)
        ]
        per_token = [
            torch.stack([part[i, :length] for part in (ours.logps, theirs.logps, ours.values, ours.entropy)], dim=1)
            for piece, ours, theirs in zip(pieces, own, reference, strict=True)
            for i, length in enumerate(map(len, piece.answers))
        ]
        numbers = [index * samples + sample for index in prompts.mine for sample in range(samples)]
        answers = [answer for fork in forks for answer in fork.answers]
        mine = list(zip(numbers, answers, per_token, self.rewards.score(responses).tolist(), strict=True))

        everyone = sorted(session.cluster.gather(mine), key=lambda response: response[0])
        _, answers, per_token, scores = map(list, zip(*everyone, strict=True))
        mask = pad_sequence([torch.ones(len(answer), dtype=torch.bool) for answer in answers], batch_first=True)
        logps, ref_logps, values, entropy = pad_sequence(per_token, batch_first=True).unbind(-1)
        rollout = Rollout(prompts, samples, answers, mask, logps, ref_logps, values, entropy, torch.tensor(scores))
        self._record(rollout, "train" if step else "eval")
        return rollout

    @contextlib.contextmanager
    def distribution(self) -> Iterator[None]:
        """Within this, policy and reference score the distribution that is sampled. Rewards are scored outside it."""
        temperature = self.settings.temperature
        with self.session.policy.scorer.sampled(temperature), self.reference.policy.scorer.sampled(temperature):
            yield

    def _record(self, rollout: Rollout, split: str) -> None:
        totals = self.rewards.total(rollout.scores).tolist()
        for number, (answer, scores) in enumerate(zip(rollout.answers, rollout.scores.tolist(), strict=True)):
            row, each = (
                rollout.prompts.rows[number // rollout.samples],
                dict(zip(self.rewards.labels, scores, strict=True)),
            )
            self.session.record(row, split, self.session.response_text(answer), reward=totals[number], rewards=each)
