"""The one scoring function: from forks to per-token log-probs, values and rewards."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from forktune.data.fork import Fork
from forktune.models import families
from forktune.models.patches import packed_attention
from forktune.models.scoring import layouts
from forktune.models.scoring.head import token_logps
from forktune.models.scoring.layouts import Batch, to_device

Head = Literal["value", "reward"]


class Scores(NamedTuple):
    """Float32, one row for each answer in the forks' order. Per-token tensors are [answers, T] and 0 past the end."""

    mask: Tensor
    logps: Tensor  # all 0 from a reward model
    values: Tensor  # the value head, before each token; all 0 without one
    entropy: Tensor  # all 0 unless asked for
    rewards: Tensor  # [answers]: the reward head, at the last token; all 0 without one
    router_losses: Tensor  # [forks]: a mixture of experts' weighted balance loss; all 0 otherwise


class Scorer(nn.Module):
    """A model with an optional scalar head. DDP and FSDP wrap this, so the head's chunks run inside their forward."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, head: Head | None = None) -> None:
        super().__init__()
        self.model = model
        self.device, self.dtype, self.head_kind = device, dtype, head
        self.shared = False  # the layout
        self.chunked = True  # false where the model changes its logits in a way that `finish_logits` does not know
        self._temperature = 1.0
        self._banned: list[int] = []
        self.filler = min({0, 1, 2, 3} - set(families.media_token_ids(model.config)))  # masked, so any plain id does
        self.head = None
        if head:
            self.head = nn.Linear(model.get_output_embeddings().in_features, 1, bias=head == "value")
            for parameter in self.head.parameters():
                nn.init.zeros_(parameter)

    def forward(self, forks: Sequence[Fork], entropy: bool = False) -> Scores:
        batch = self.lay_out(forks)
        answers = [answer for fork in forks for answer in fork.answers]
        lengths = torch.tensor(list(map(len, answers)))
        mask = to_device(torch.arange(int(lengths.max())) < lengths[:, None], self.device)
        zeros = torch.zeros(mask.shape, device=self.device)
        logps = values = entropies = zeros
        rewards, router_losses = zeros.new_zeros(len(answers)), zeros.new_zeros(len(forks))

        router_weight = families.router_loss_weight(self.model.config) if torch.is_grad_enabled() else 0
        hidden, output = self._hidden_states(batch, {"output_router_logits": True} if router_weight else {})
        if router_weight:
            router_losses = router_weight * self._balance_losses(output.router_logits, batch)
        if self.head is not None:
            scalars = self.head(hidden.float()).sum(-1)  # [N]; FSDP would object to a view
            rewards = scalars if self.head_kind == "reward" else rewards
            values = zeros.masked_scatter(mask, scalars) if self.head_kind == "value" else values
        if self.head_kind != "reward":
            targets = to_device(torch.tensor([token for answer in answers for token in answer]), self.device)
            head = self.model.get_output_embeddings()
            frozen = not any(parameter.requires_grad for parameter in head.parameters())
            logits_of, states = (self._logits, hidden) if self.chunked else (self._distribution, output.logits[0])
            flat_logps, flat_entropy = token_logps(logits_of, states, targets, head.out_features, frozen, entropy)
            logps = zeros.masked_scatter(mask, flat_logps)
            entropies = zeros if flat_entropy is None else zeros.masked_scatter(mask, flat_entropy)
        return Scores(mask, logps, values, entropies, rewards, router_losses)

    def lay_out(self, forks: Sequence[Fork]) -> Batch:
        if not self.shared:
            return layouts.padded(forks, self.filler)
        if families.prompt_attends_both_ways(self.model.config):  # so its first tokens depend on the rest
            return layouts.shared(forks)
        return layouts.shared(forks, layouts.stem_length(forks, families.media_token_ids(self.model.config)))

    def next_token(self, inputs: dict[str, Any], positions: Tensor) -> tuple[Tensor, Any, Tensor]:
        """Run a left-padded step of sampling. Return the logits [B, V], the cache, and the last tokens' positions."""
        used = positions

        def set_positions(options: dict[str, Any]) -> None:
            nonlocal used
            if options.get("position_ids") is not None and options["position_ids"].ndim == 3:  # M-RoPE's own
                used = options["position_ids"]
            elif "position_ids" in options:  # models with ALiBi take none
                options["position_ids"] = positions

        with self._hooks(set_positions, lambda hidden: hidden[:, -1:]), self._autocast():
            output = self.model(**inputs, use_cache=True)
        return self._distribution(output.logits[:, -1]), output.cache, used[..., -1:]

    @contextlib.contextmanager
    def sampled(self, temperature: float) -> Iterator[None]:
        """Within this, sampling and scoring both use the temperature, and both ban media placeholders."""
        before = self._temperature, self._banned
        self._temperature, self._banned = temperature, families.media_token_ids(self.model.config)
        try:
            yield
        finally:
            self._temperature, self._banned = before

    def _hidden_states(self, batch: Batch, extra: dict[str, Any]) -> tuple[Tensor, Any]:
        """Return the states that the head needs, [N, H], and the model's output.

        The pass enters at the model's own top-level forward, so that media, scaling and wrappers all take effect.
        Hooks change only the position ids, and what reaches the output embeddings.
        """
        seen: dict[str, Any] = {}

        def set_positions(options: dict[str, Any]) -> None:
            mask = options.get("attention_mask")
            seen["mask"] = mask if isinstance(mask, Tensor) else None
            if batch.pack is not None:
                own = options.get("position_ids")
                own = torch.arange(batch.ids.shape[1], device=self.device)[None] if own is None else own
                columns, starts, skipped = (to_device(index, self.device) for index in batch.pack[:3])
                options["position_ids"] = own[..., columns] - own[..., starts] + own[..., :1] + skipped

        def select(hidden: Tensor) -> Tensor:
            wanted = batch.last if self.head_kind == "reward" else batch.predicting
            wanted = layouts.trim(wanted, batch, hidden.shape[1], seen.get("mask"))
            seen["hidden"] = hidden.flatten(0, 1).index_select(0, to_device(wanted, self.device))
            return seen["hidden"][None, : 0 if self.chunked or self.head_kind == "reward" else None]

        inputs = {"input_ids": batch.ids, "attention_mask": batch.mask.long(), **batch.media}
        inputs |= families.token_types(self.model, batch.ids, batch.is_answer)
        inputs = {name: to_device(value, self.device) for name, value in inputs.items()}
        with self._hooks(set_positions, select), packed_attention.packed(batch.pack), self._autocast():
            output = self.model(**inputs, **extra, use_cache=False)
        return seen["hidden"], output

    @contextlib.contextmanager
    def _hooks(self, before_decoder: Callable[[Any], None], before_head: Callable[[Tensor], Tensor]) -> Iterator[None]:
        decoder, head = self.model.get_decoder(), self.model.get_output_embeddings()
        with (
            decoder.register_forward_pre_hook(lambda _, args, options: before_decoder(options), with_kwargs=True),
            head.register_forward_pre_hook(lambda _, args: before_head(args[0])),
            self.model.get_input_embeddings().register_forward_hook(lambda _, args, out: self._touching_media(out)),
        ):
            yield

    def _autocast(self) -> torch.autocast:
        # Its cache would keep a bfloat16 copy of every trained weight through the pass, and undo the sharding.
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def _logits(self, hidden: Tensor) -> Tensor:
        with self._autocast():
            logits = self.model.get_output_embeddings()(hidden)
        return self._distribution(families.finish_logits(self.model.config, logits.float()))

    def _distribution(self, logits: Tensor) -> Tensor:
        """Return the float32 logits of the one distribution that is both sampled and scored."""
        logits = logits.float() if self._temperature == 1 else logits.float() / self._temperature
        if self._banned:
            logits = logits.index_fill(-1, to_device(torch.tensor(self._banned), self.device), -torch.inf)
        return logits

    def _balance_losses(self, router_logits: Sequence[Tensor], batch: Batch) -> Tensor:
        """The Switch balance loss over each fork alone, so that it does not depend on how a batch is cut."""
        probabilities = torch.stack([layer.float().softmax(-1).flatten(0, -2) for layer in router_logits])  # [L, T, E]
        picked = probabilities.topk(self.model.config.get_text_config().num_experts_per_tok).indices
        load = torch.zeros_like(probabilities).scatter_(-1, picked, 1.0)
        per_fork = [(load[:, at].mean((0, 1)) * probabilities[:, at].mean((0, 1))).sum() for at in batch.fork_tokens]
        return probabilities.shape[-1] * torch.stack(per_fork)

    def _touching_media(self, embeddings: Tensor) -> Tensor:
        """Add a zero that depends on the trainable media weights.

        A rank with only text then reduces the same gradients as the others, and in the same order.
        """
        modules = families.towers(self.model) + families.projectors(self.model) if torch.is_grad_enabled() else []
        zeros = [0 * p.flatten()[0] for module in modules for p in module.parameters() if p.requires_grad]
        return embeddings + sum(zeros) if zeros else embeddings
