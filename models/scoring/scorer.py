"""The one scoring function: from forks to per-token log-probs, values and rewards."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from forktune.data.fork import Fork
from forktune.models import families
from forktune.models.attention import packed_attention, recurrent_layers
from forktune.models.attention.packing import CacheHooks
from forktune.models.device import to_device
from forktune.models.mesh import SequenceGroup
from forktune.models.patches import long_rope, video_lengths
from forktune.models.patches.hooks import forward_hooks
from forktune.models.scoring import balance as expert_balance
from forktune.models.scoring import layout_choice, layouts, whisper
from forktune.models.scoring.head import TokenTerm, token_logprobs, token_terms
from forktune.models.scoring.layouts import ModelInputs
from forktune.models.scoring.plan import UNMODIFIED, Balance, Distribution, Head, ScoringPlan
from forktune.models.scoring.positions import going_on_from, packed_position_ids
from forktune.models.scoring.prefix_kv import CachedPrefix, ForkPart, Record
from forktune.models.scoring.scores import Scores
from forktune.models.scoring.sequence_parallel import WHOLE_ROW, ScoringCall, SlicedRow, WholeRow, call_to_serve


class NextToken(NamedTuple):
    logits: Tensor  # [B, V], as the model gives them
    cache: Any
    positions: Tensor  # [B, 1], or [axes, B, 1] under M-RoPE: those of the last tokens that went in


class Prefilled(NamedTuple):
    next_positions: Tensor  # [forks], or [axes, forks] under M-RoPE: the position id of the token after each
    logits: Tensor  # [forks, V] for that token, if they were asked for


class ScoringModel(nn.Module):
    """A model with an optional scalar head. DDP and FSDP wrap this, so the head's chunks run inside their forward."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        head: Head | None = None,
        ranks: SequenceGroup | None = None,
    ) -> None:
        super().__init__()
        self.ranks = ranks
        self.model = model
        self.device = device
        self.dtype = dtype
        self.media_ids = tuple(families.media_token_ids(model.config))
        self.pad_id = min({0, 1, 2, 3} - set(self.media_ids))  # padding is masked, so any plain id does
        recurrent = nn.ModuleList(families.recurrent_layers(model))
        self.has_recurrent_layers = bool(recurrent)
        # With a bias, masked padding would still reach the convolution.
        self._may_pad_left = all(layer.bias is None for layer in recurrent.modules() if isinstance(layer, nn.Linear))
        self.transcribes = families.transcribes(model.config)
        if self.transcribes:
            whisper.share_cross_attention(model)
        self.head = None
        if head is not None:
            self.head = nn.Linear(model.get_output_embeddings().weight.shape[1], 1, bias=head == "value")
            for parameter in self.head.parameters():
                nn.init.zeros_(parameter)

    def forward(
        self,
        forks: Sequence[Fork],
        plan: ScoringPlan,
        distribution: Distribution = UNMODIFIED,
        entropy: bool = False,
        balance: Balance = "fork",
        token_term: TokenTerm | None = None,
    ) -> Scores:
        """With a `token_term`, such as a divergence from a teacher, its values take the place of the log-probs."""
        own = ScoringCall(forks, distribution, entropy, balance, keeps_head=token_term is not None)
        call, inputs, row = self._begin(own, plan)
        router_weight = families.router_loss_weight(self.model.config) if torch.is_grad_enabled() else 0
        hidden, output, _ = self._run_model(
            inputs, _kept_positions(inputs, plan), plan, bool(router_weight), self._cached(forks, plan), row=row
        )  # [N, H]

        zeros = torch.zeros(len(hidden), device=self.device)
        scalars = zeros if plan.head is None else self._scalars(hidden)
        logprobs = entropies = zeros
        if plan.head != "reward":
            states = hidden if plan.logits == "chunked" else output.logits
            logprobs, entropies = self._from_logits(states, call, plan, row, token_term)
        token_sets = inputs.fork_tokens if call.balance == "fork" else inputs.answer_tokens
        routing = zeros[:0]
        if router_weight:
            own_sets = [row.own_positions(tokens) for tokens in token_sets]
            routing = expert_balance.routing_sums(self.model.config, output.router_logits, own_sets)
        (logprobs, scalars, entropies), routing = row.joined([logprobs, scalars, entropies], routing)

        scores = Scores.zeros(forks, self.device)
        if call is not own:  # an idle pass, whose backward pass must still reach all that this rank has computed
            return scores._replace(logprobs=scores.logprobs + logprobs[:0].sum())
        if router_weight:
            scores = scores._replace(router_losses=router_weight * expert_balance.losses(routing, token_sets))
        if plan.head == "reward":
            return scores._replace(rewards=scalars)
        flat = {"logprobs": logprobs, "values": scalars, "entropy": entropies.detach()}
        return scores._replace(**{name: scores.logprobs.masked_scatter(scores.mask, one) for name, one in flat.items()})

    def _begin(self, own: ScoringCall, plan: ScoringPlan) -> tuple[ScoringCall, ModelInputs, WholeRow]:
        """Return the call that this pass serves. Where rows are sliced, an idle rank takes up another's."""
        if self.ranks is None or not plan.slices_rows:
            return own, self.lay_out(own.forks, plan), WHOLE_ROW
        call, owner = call_to_serve(self.ranks, own)
        inputs = self.lay_out(call.forks, plan)
        if owner is None:
            return call, inputs, WHOLE_ROW
        kept = len(_kept_positions(inputs, plan))
        return call, inputs, SlicedRow(self.ranks, inputs.ids.shape[1], kept, owner if call.keeps_head else None)

    def _from_logits(
        self, states: Tensor, call: ScoringCall, plan: ScoringPlan, row: WholeRow, token_term: TokenTerm | None
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probs and the entropies, both [N]. `states` are hidden states, or logits if they must be."""
        from_states = self._logits if plan.logits == "chunked" else Distribution.apply
        logits_of = functools.partial(from_states, call.distribution)
        lm_head = self.model.get_output_embeddings()
        frozen = not any(parameter.requires_grad for parameter in lm_head.parameters())
        head: dict[str, Any] = {"vocabulary": len(lm_head.weight), "frozen": frozen}
        if token_term is not None:
            terms = token_terms(logits_of, states, token_term, **head).float()
            return terms, torch.zeros_like(terms)
        ids = torch.tensor([token for fork in call.forks for answer in fork.answers for token in answer.scored_ids])
        targets = to_device(row.head_share(ids), self.device)
        return token_logprobs(logits_of, states, targets, **head, entropy=call.entropy)

    def final_states(self, forks: Sequence[Fork], plan: ScoringPlan) -> Tensor:
        """Return what `frozen_head` turns into each scored token's logits: [N, H], or those themselves if it must."""
        plan = dataclasses.replace(plan, head=None)
        _, inputs, row = self._begin(ScoringCall(forks, keeps_head=True), plan)
        hidden, output, _ = self._run_model(inputs, inputs.predicting, plan, cached=self._cached(forks, plan), row=row)
        return hidden if plan.logits == "chunked" else output.logits

    @torch.no_grad()
    def frozen_head(self, plan: ScoringPlan) -> Callable[[Tensor], Tensor]:
        """Return the output embeddings as they are now, as a function that needs neither FSDP nor an adapter."""
        if plan.logits != "chunked":
            return Tensor.float
        weight, bias = self.head_weights()

        def logits_of(states: Tensor) -> Tensor:
            with self.autocast():
                return families.finish_logits(self.model.config, nn.functional.linear(states, weight, bias).float())

        return logits_of

    def head_weights(self) -> tuple[Tensor, Tensor | None]:
        """Return [V, H] and [V]. They are a copy, unless the layer is plain, whole and never changes."""
        layer = self.model.get_output_embeddings()
        is_plain = type(layer) is nn.Linear and not layer._forward_hooks and not isinstance(self, FSDPModule)
        if is_plain and not layer.weight.requires_grad:
            return layer.weight, layer.bias
        # The layer is linear whatever adapts it, so its outputs at 0 and at the unit vectors say all of it.
        basis = torch.eye(layer.weight.shape[1] + 1, device=self.device, dtype=self.dtype)[:, :-1]
        with self.autocast():
            outputs = layer(basis)
        return (outputs[:-1] - outputs[-1]).T, outputs[-1].clone()

    def _cached(self, forks: Sequence[Fork], plan: ScoringPlan) -> CachedPrefix | None:
        if not isinstance(forks[0], ForkPart):
            return None
        return forks[0].prefix.cached(functools.partial(self._read_prefix, plan), forks[0].is_last)

    def lay_out(self, forks: Sequence[Fork], plan: ScoringPlan) -> ModelInputs:
        return layout_choice.lay_out(self.model, forks, plan, self.pad_id, self.device)

    def prefill(
        self,
        inputs: ModelInputs,
        plan: ScoringPlan,
        record: Record,
        cached: CachedPrefix | None = None,
        with_logits: bool = True,
    ) -> Prefilled:
        """Run a packed pass, and give each layer's keys or states to `record`.

        Each fork's one answer ends in a dummy token, which alone is scored, and gives the next position id.
        """
        plan = dataclasses.replace(plan, logits="scored" if with_logits else "chunked", head=None)
        _, output, position_ids = self._run_model(inputs, inputs.predicting, plan, cached=cached, record=record)
        return Prefilled(position_ids[..., 0, to_device(inputs.last, self.device)], output.logits)

    def _read_prefix(self, plan: ScoringPlan, fork: Fork, record: Record) -> Tensor:
        return self.prefill(self.lay_out([fork], plan), plan, record, with_logits=False).next_positions

    def decode_step(self, network: Any, arguments: dict[str, Any]) -> Tensor:
        """From ids of [B, 1] to logits of [B, V], under `paged_attention`. `network` is the model, perhaps compiled."""
        with self.autocast():
            return network(**arguments, use_cache=False).logits[:, -1]

    def next_token(self, arguments: dict[str, Any], positions: Tensor) -> NextToken:
        """Run one left-padded step of decoding. It is a method of this module so that FSDP gathers weights for it."""

        def set_positions(options: dict[str, Any]) -> None:
            nonlocal positions
            given = options.get("position_ids")
            if given is not None and given.ndim == 3:  # M-RoPE works out its own
                positions = given
            elif "position_ids" in options:  # models with ALiBi take none
                options["position_ids"] = positions

        def last_position(hidden: Tensor) -> Tensor:
            return hidden[:, -1:]

        if self.transcribes:
            arguments = whisper.arguments(self.model.config, arguments)
        with (
            forward_hooks(self.model, set_positions, last_position),
            long_rope.by_own_length(self.model, positions[..., -1:] + 1),
            video_lengths.without_padding(self.model),
            self.autocast(),
        ):
            output = self.model(**arguments, use_cache=True)
        return NextToken(output.logits[:, -1], output.cache, positions[..., -1:])

    def _run_model(
        self,
        inputs: ModelInputs,
        positions: Tensor,
        plan: ScoringPlan,
        with_router: bool = False,
        cached: CachedPrefix | None = None,
        record: Record | None = None,
        row: WholeRow = WHOLE_ROW,
    ) -> tuple[Tensor, Any, Tensor]:
        """Return the last hidden states at `positions`, [N, H]; the output, with logits as [N, V]; and position ids.

        The pass enters at the model's own top-level forward, so that media, scaling and wrappers all take effect.
        Hooks change only the position ids, and what reaches the output embeddings.
        """
        seen: dict[str, Any] = {}  # what the hooks learn during the pass
        exchange = CacheHooks(cached and cached.layers, record, [] if record is None else positions.tolist(), row.ranks)

        def set_positions(options: dict[str, Any]) -> None:
            mask = options.get("attention_mask")
            seen["mask"] = mask if isinstance(mask, Tensor) else None
            if inputs.packing is not None:
                options["position_ids"] = packed_position_ids(inputs.packing, options.get("position_ids"), self.device)
                if cached is not None:
                    options["position_ids"] = going_on_from(cached, inputs.packing, options["position_ids"])
                if self.has_recurrent_layers:
                    route = recurrent_layers.PackedRoute(inputs.packing, exchange, self.device, self._may_pad_left)
                    options[recurrent_layers.KEYWORD] = route
            seen["position_ids"] = options.get("position_ids")

        def select_positions(hidden: Tensor) -> Tensor:  # [rows, T, H]
            seen["index"] = positions
            if row.ranks is None:
                seen["index"] = layouts.positions_in_output(positions, inputs, hidden.shape[1], seen.get("mask"))
            seen["hidden"] = row.states_at(hidden.flatten(0, 1), seen["index"])
            if plan.logits == "chunked" or plan.head == "reward":
                return seen["hidden"][None, :0]  # the model is to compute no logits
            return seen["hidden"][None] if plan.logits == "scored" else hidden

        arguments = {"input_ids": inputs.ids, "attention_mask": inputs.mask.long(), **inputs.media}
        if inputs.packing is not None and inputs.packing.cached and not inputs.media:
            length = inputs.packing.cached_length + inputs.ids.shape[1]
            arguments |= families.token_types_after_prompt(self.model.config, length)
        else:
            arguments |= families.token_types(self.model, inputs.ids, inputs.is_answer)
        arguments = {name: to_device(tensor, self.device) for name, tensor in arguments.items()}
        if self.transcribes:
            arguments = whisper.arguments(self.model.config, arguments, inputs.rows_per_audio)
        router = {"output_router_logits": True} if with_router else {}
        if with_router and row.ranks is not None:  # the model's own balance loss would lay it over a slice's tokens
            del arguments["attention_mask"]
        with (
            forward_hooks(self.model, set_positions, select_positions, self._add_dummy_media_gradient),
            packed_attention.packed(inputs.packing, exchange),
            row.entering(families.decoder(self.model)),
            long_rope.by_own_length(self.model, row.own_tokens(inputs.lengths, axis=1)),
            video_lengths.without_padding(self.model),
            self.autocast(),
        ):
            output = self.enter_model(**arguments, **router, use_cache=False)
        # Checkpointed blocks keep the exchange for their second run, so their graph would otherwise hold on to itself.
        exchange.record = None
        output.logits = output.logits.flatten(0, 1)
        if plan.logits == "all" and plan.head != "reward":
            output.logits = output.logits[to_device(seen["index"], self.device)]
        return seen["hidden"], output, seen["position_ids"]

    def enter_model(self, **arguments: Any) -> Any:
        return self.model(**arguments)

    def autocast(self) -> AbstractContextManager[Any]:
        # Its cache would keep a bfloat16 copy of every trained weight through the pass, and undo the sharding.
        if self.dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def _scalars(self, hidden: Tensor) -> Tensor:
        """Apply the value or reward head: [N, H] to [N]."""
        assert self.head is not None, "the plan names a head that this scorer was not built with"
        return self.head(hidden.float()).sum(-1)  # FSDP would object to the view that squeeze gives

    def _logits(self, distribution: Distribution, hidden: Tensor) -> Tensor:
        with self.autocast():
            logits = self.model.get_output_embeddings()(hidden)
        return distribution.apply(families.finish_logits(self.model.config, logits.float()))

    def _add_dummy_media_gradient(self, embeddings: Tensor) -> Tensor:
        """Add a zero that depends on the trainable media weights.

        A rank with only text then reduces the same gradients as the others, and in the same order.
        """
        if not torch.is_grad_enabled():
            return embeddings
        media_modules = nn.ModuleList(families.towers(self.model) + families.projectors(self.model))
        zeros = [0 * parameter.flatten()[0] for parameter in media_modules.parameters() if parameter.requires_grad]
        return embeddings + sum(zeros) if zeros else embeddings


def _kept_positions(inputs: ModelInputs, plan: ScoringPlan) -> Tensor:
    """A pass keeps N positions: the one before each scored token, or for a reward each answer's last."""
    return inputs.last if plan.head == "reward" else inputs.predicting
