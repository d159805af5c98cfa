"""What a new adapter is put on, and what it leaves alone, in words."""

from collections.abc import Iterable

from forktune.models import families
from forktune.models.adapters.adapter_set import Adapters
from forktune.models.options import LoraOptions


def describe(adapters: Adapters, lora: LoraOptions) -> str:
    """`adapters` must be on a model that is not quantised, whose weights can be counted."""
    model = adapters.model
    targets = adapters.targets
    lines = [f"LoRA of rank {lora.r} adapts:"]
    if targets.language:
        lines.append(f"  {len(targets.language)} linear layers of the language model ({_kinds(targets.language)})")
    if targets.experts:
        lines.append(f"  {len(targets.experts)} weights of the experts ({_kinds(targets.experts)}), for each expert")
    if targets.towers:
        lines.append(f"  {len(targets.towers)} linear layers of the tower")
    if lora.token_ids:
        lines.append(f"  the rows of {len(lora.token_ids)} token(s) in the embeddings and the head")

    expert_weights = sum(weight.numel() for weight in families.expert_weights(model).values())
    if expert_weights and not targets.experts:
        all_weights = sum(weight.numel() for name, weight in model.named_parameters() if "lora_" not in name)
        share = expert_weights / all_weights
        lines.append(f"  but not the experts, which are {share:.0%} of the weights; see model.lora.experts")
    if families.towers(model) and not targets.towers:
        lines.append("  but not the vision or audio encoder; see model.lora.encoder")
    return "\n".join(lines)


def _kinds(paths: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in paths))
