"""What differs between model families. The rest of `models/` asks here, and `engine/` names no family."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from forktune.models.options import Trainable

# One picture's or clip's tower arguments, and a function that puts its output back in the batch's shape.
TowerCall = tuple[dict[str, Any], Callable[[Tensor], Tensor]]


def towers(model: Any) -> list[nn.Module]:
    """Return the vision and audio encoders."""
    found = [model.get_encoder(modality=modality) for modality in ("image", "audio")]
    return [tower for tower in found if tower not in (model, model.base_model)]


def projectors(model: Any) -> list[nn.Module]:
    """Return the modules between the towers and the language model."""
    encoders = towers(model)
    if not encoders:
        return []
    others = (*encoders, model.get_decoder(), model.get_output_embeddings())
    beside_towers = [child for child in model.base_model.children() if child not in others and list(child.parameters())]
    mergers = [getattr(tower, "merger", None) for tower in encoders]  # Qwen-VL's projector is inside its tower
    return beside_towers + [merger for merger in mergers if isinstance(merger, nn.Module)]


def language_modules(model: Any) -> list[nn.Module]:
    return [model.get_decoder(), model.get_output_embeddings()] if towers(model) else [model]


def trained_whole(model: Any, trainable: Trainable) -> list[nn.Module]:
    """Return the modules whose own weights train, as opposed to an adapter on them."""
    modules = []
    if trainable.language_model:
        modules += language_modules(model)
    if trainable.towers:
        modules += towers(model)
    if trainable.projectors:
        modules += projectors(model)
    return modules


def blocks(module: Any, model: Any) -> list[nn.Module]:
    """Return the repeated layers within `module`: the units of checkpointing and sharding."""
    block_classes: set[str] = set()
    for part in model.modules():
        block_classes.update(getattr(part, "_no_split_modules", None) or ())

    def is_block(layer: nn.Module) -> bool:
        return any(kind.__name__ in block_classes for kind in type(layer).__mro__)  # FSDP subclasses them

    stacks = [stack for stack in module.modules() if isinstance(stack, nn.ModuleList)]
    return [layer for stack in stacks for layer in stack if is_block(layer)]


def is_silu_gated(module: Any) -> bool:
    """Say whether a layer is known to be down_proj(silu(gate_proj(x)) × up_proj(x)), and nothing more."""
    known = type(module).__name__ in ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP")
    return known and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation")


def context_length(config: Any) -> int:
    text = config.get_text_config()
    # Models with ALiBi or a recurrent state name no limit.
    return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or 2**20


def media_token_ids(config: Any) -> list[int]:
    ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return [token for token in ids if token is not None and token < config.get_text_config().vocab_size]


def prompt_attends_both_ways(config: Any) -> bool:
    return config.model_type == "paligemma"


def token_types(model: Any, ids: Tensor, is_answer: Tensor) -> dict[str, Tensor]:
    """Return the per-token inputs that a family needs beside the ids. GPT-2 accepts them, but must not get them."""
    config = model.config
    if prompt_attends_both_ways(config):  # without this the answer would too
        return {"token_type_ids": is_answer.long()}
    if config.model_type == "gemma3":  # each picture attends both ways
        return {"token_type_ids": (ids == config.image_token_id).long()}
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:  # M-RoPE places pictures on a grid
        return {"mm_token_type_ids": (ids == config.image_token_id).long()}
    return {}


def finish_logits(config: Any, logits: Tensor) -> Tensor:
    """Apply what Cohere, Granite and Gemma 2 do to logits after the head. Start-up checks this against the model."""
    text = config.get_text_config()
    if scale := getattr(text, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(text, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(text, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


def router_loss_weight(config: Any) -> float:
    text = config.get_text_config()
    if not hasattr(text, "num_experts_per_tok"):
        return 0.0
    return getattr(text, "router_aux_loss_coef", None) or 0.0


def why_not_shared(model: Any) -> str | None:
    """Return a reason that this model cannot share a prompt, where one is known without running it."""
    text = model.config.get_text_config()
    other_layers = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if other_layers:
        return f"its {', '.join(sorted(other_layers))} layers mix tokens in ways that a mask does not control"
    if text._attn_implementation not in ("sdpa", "eager") or not model.get_decoder()._can_set_attn_implementation():
        return "its attention cannot be replaced"
    return None


def tower_calls(tower: Any, arguments: dict[str, Any]) -> Iterator[TowerCall]:
    """Split a tower's batched arguments into one call for each picture or clip."""
    main = next(iter(arguments))
    if arguments.get("grid_thw") is not None:  # Qwen-VL: every picture's patches are in one flat list
        grids = arguments["grid_thw"]
        for patches, grid in zip(arguments[main].split(grids.prod(-1).tolist()), grids, strict=True):
            yield {**arguments, main: patches, "grid_thw": grid[None]}, lambda output: output
        return
    count = len(arguments[main])
    for item in range(count):
        call = {
            name: value[item : item + 1] if isinstance(value, Tensor) and len(value) == count else value
            for name, value in arguments.items()
        }
        if tower.config.model_type == "idefics2_vision":
            yield _without_padding(call, tower.config.patch_size)
        else:
            # A mask that hides nothing is left out in some batches; leave it out in all, so the call is the same.
            mask = call.get("attention_mask")
            if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.all():
                call["attention_mask"] = None
            yield call, lambda output: output


def _without_padding(call: dict[str, Any], patch: int) -> TowerCall:
    """Idefics2 pads each picture to the batch's largest. Cropped, its output does not depend on its neighbours."""
    mask = call["patch_attention_mask"]  # [1, rows, columns]
    rows = int(mask[0, :, 0].sum())
    columns = int(mask[0, 0].sum())
    pixels = call["pixel_values"][..., : rows * patch, : columns * patch]

    def padded(output: Tensor) -> Tensor:  # [1, rows × columns, H]; the connector masks the zeros
        grid = output.unflatten(1, (rows, columns))
        return nn.functional.pad(grid, (0, 0, 0, mask.shape[2] - columns, 0, mask.shape[1] - rows)).flatten(1, 2)

    return {**call, "pixel_values": pixels, "patch_attention_mask": mask[:, :rows, :columns].contiguous()}, padded
