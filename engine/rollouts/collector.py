"""A rollout: sample each prompt's responses, score them, and gather them on every rank."""

from forktune.data.randomness import derive_seed
from forktune.engine.config import Config
from forktune.engine.rewards import ResponseGroup
from forktune.engine.rollouts.responses import Prompts, Response, by_answer, with_completions, with_total_rewards
from forktune.engine.training.micro_batches import score_forks
from forktune.engine.training.model_set import ModelSet
from forktune.models.sampling.interface import Completion, Request, SamplingParams


class Collector:
    def __init__(self, config: Config, models: ModelSet) -> None:
        self.config = config
        self.models = models
        # Every pass of policy and reference scores the distribution that is sampled.
        self.distribution = models.generator.distribution(config.rollout.temperature)

    def roll_out(self, prompts: Prompts, step_number: int) -> list[Response]:
        """Sample and score this rank's prompts. Return all ranks' responses, in the order of their prompts."""
        models = self.models
        indices = prompts.local_indices
        sampled = self._sample(prompts, step_number)

        forks = []
        groups = []
        for index, completions in zip(indices, sampled, strict=True):
            forks.append(with_completions(prompts.fork(index), completions))
            texts = [models.generator.text(completion, self.config.rollout.stop) for completion in completions]
            groups.append(ResponseGroup(prompts.rows[index], texts, [completion.ids for completion in completions]))
        # Scored again instead of taken from the sampler, so that old, new and reference log-probs round alike.
        old = by_answer(
            score_forks(models.batcher, models.policy, forks, self.distribution, entropy=True, are_samples=True)
        )
        reference = None
        if models.reference is not None:
            reference = by_answer(models.reference.score(forks, are_samples=True, distribution=self.distribution))
        rewards = models.rewards.score(groups)  # [responses, rewards]

        responses: list[Response] = []
        for index, completions, group in zip(indices, sampled, groups, strict=True):
            for completion, text in zip(completions, group.texts, strict=True):
                number = len(responses)
                responses.append(
                    Response(
                        prompt_index=index,
                        completion=completion,
                        text=text,
                        rewards=rewards[number].clone(),
                        old_logps=old[number].logps,
                        ref_logps=None if reference is None else reference[number].logps,
                        old_values=old[number].values,
                        entropy=old[number].entropy,
                    )
                )
        gathered = sorted(models.cluster.all_gather(responses), key=lambda response: response.prompt_index)
        return with_total_rewards(gathered, models.rewards)

    def _sample(self, prompts: Prompts, step_number: int) -> list[list[Completion]]:
        settings = self.config.rollout
        requests = []
        for index in prompts.local_indices:
            row = prompts.rows[index]
            seed = derive_seed(self.config.seed, "sample", step_number, row.index)
            room = self.models.renderer.room_after(row)
            requests.append(Request(prompts.fork(index), settings.samples_per_prompt, seed, room=room))
        params = SamplingParams(settings.max_new_tokens, self.distribution, stop_strings=tuple(settings.stop))
        return self.models.generator.sampler.sample(requests, params)
