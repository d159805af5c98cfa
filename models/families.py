"""What differs between model families. The rest of `models/` asks here, and `engine/` names no family."""

import inspect
import math
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from forktune.data.media.modalities import MODALITIES
from forktune.models.options import Trainable

# Those whose videos of different lengths and sizes are known to be scored rightly in one pass.
_VIDEO_FAMILIES = (
    "smolvlm", "internvl", "llava_onevision", "qwen2_vl", "qwen2_5_vl", "qwen2_5_omni_thinker",
    "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe",
)  # fmt: skip


class Widths(NamedTuple):
    hidden: int
    feed_forward: int
    keys: int  # of all the key heads together
    heads: int


def takes_media(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING or transcribes(config)


def transcribes(config: Any) -> bool:
    """Whisper's decoder reads its clip by cross-attention, and not among its tokens."""
    return config.model_type == "whisper"


def is_unsupported(config: Any) -> bool:
    return config.is_encoder_decoder and not transcribes(config)


def cross_attended_positions(config: Any) -> int:
    """Return how many of the encoder's positions each of the decoder's layers has keys for."""
    return config.max_source_positions if transcribes(config) else 0


def text_answering_part(config: Any) -> Any:
    """Qwen's Omni models also hold a part that speaks the answer. Only the thinker is loaded."""
    return getattr(config, "thinker_config", None) or config


def decoder(model: Any) -> Any:
    """Return the language model without its head."""
    found = model.get_decoder()
    return model.model if found is model and hasattr(model, "model") else found  # Omni's thinker does not say


def towers(model: Any) -> list[nn.Module]:
    """Return the vision and audio encoders. Some models, such as Gemma 4 12B, take media without any."""
    if transcribes(model.config):
        return [model.get_encoder()]
    found = dict.fromkeys(model.get_encoder(modality=modality) for modality in MODALITIES)
    return [tower for tower in found if tower not in (None, model, model.base_model)]


def projectors(model: Any) -> list[nn.Module]:
    """Return the modules between the towers and the language model."""
    encoders = towers(model)
    language = decoder(model)
    if model.base_model is language or not (encoders or takes_media(model.config)):
        return []
    others = (*encoders, language, model.get_output_embeddings())
    beside_towers = [child for child in model.base_model.children() if child not in others and list(child.parameters())]
    mergers = [getattr(tower, "merger", None) for tower in encoders]  # Qwen-VL's projector is inside its tower
    return beside_towers + [merger for merger in mergers if isinstance(merger, nn.Module)]


def language_modules(model: Any) -> list[nn.Module]:
    return [decoder(model), model.get_output_embeddings()] if towers(model) or projectors(model) else [model]


def embedding_weights(model: Any) -> list[Tensor]:
    return [layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)]


def expert_weights(model: Any) -> dict[str, nn.Parameter]:
    """Return the weights, by path, that hold a matrix for each of a mixture's experts, [experts, ·, ·]."""
    return {path: weight for path, weight in model.named_parameters() if weight.ndim == 3 and "experts." in path}


def widths(model: Any) -> Widths:
    """Return the language model's sizes, for estimates. Where its layers differ, they are the first one's."""
    text = model.config.get_text_config()

    def size(name: str, default: int) -> int:
        value = vars(text).get(text.attribute_map.get(name, name))  # as an attribute, one that varies would raise
        return (value[0] if isinstance(value, list | tuple) else value) or default

    hidden = model.get_input_embeddings().weight.shape[1]
    heads = size("num_attention_heads", 1)
    keys = size("num_key_value_heads", heads) * size("head_dim", hidden // heads)
    return Widths(hidden, size("intermediate_size", 4 * hidden), keys, heads)


def tower_positions(config: Any, media: dict[str, Tensor]) -> int:
    """Return about how many patches and frames a fork's media are to the towers, for estimates."""
    positions = 0
    for pixels in (tensor for name, tensor in media.items() if name.startswith("pixel_values")):
        patch = getattr(getattr(config, "vision_config", None), "patch_size", None) or 16
        patch_pixels = patch**2 if isinstance(patch, int) else math.prod(patch)  # InternVL gives both sides
        is_cut_into_patches = pixels.ndim < 4
        positions += pixels.shape[:-1].numel() if is_cut_into_patches else pixels.numel() // (3 * patch_pixels)
    features = media.get("input_features")
    if features is not None:  # [clips, mel bins, frames], or the last two swapped. A tower first halves the frames.
        positions += len(features) * max(features.shape[1:]) // 2
    return positions


def fully_trained(model: Any, trainable: Trainable) -> list[nn.Module]:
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
    block_classes = {"GradientCheckpointingLayer"}  # some towers mark their blocks only by this base class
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


def is_llama_block(block: Any) -> bool:
    """Say whether a block is known to be attention with rotary embeddings and a gated layer, each after RMSNorm."""
    known = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
    return type(block).__name__.removeprefix("FSDP") in known and is_silu_gated(block.mlp)


def context_length(config: Any) -> int:
    if transcribes(config):
        return config.max_target_positions
    text = config.get_text_config()
    # Models with ALiBi or a recurrent state name no limit.
    return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or 2**20


def media_token_ids(config: Any) -> list[int]:
    """Return the tokens at which the model would look for media, and which an answer therefore must not contain."""
    kinds = ["image", "video", "audio"]
    if config.model_type.endswith("omni_thinker"):  # it counts the media by the tokens that open them
        kinds += ["vision_start", "audio_start"]
    ids = (getattr(config, f"{kind}_token_id", None) for kind in kinds)
    return [token for token in ids if token is not None and token < config.get_text_config().vocab_size]


def unsampled_ids(model: Any) -> list[int]:
    """Return the tokens that no sample may have. A media placeholder would ask for media that are not there."""
    config = model.config
    if not transcribes(config):
        return media_token_ids(config)
    # Those that Whisper's own `generate` suppresses, and its languages, tasks and timestamps, which follow its end.
    suppressed = model.generation_config.suppress_tokens or ()
    return sorted({*suppressed, *range(config.eos_token_id + 1, config.vocab_size)})


def prompt_attends_both_ways(config: Any) -> bool:
    return config.model_type == "paligemma"


def processor_needs_image(config: Any) -> bool:
    return config.model_type == "paligemma"


def missing_media(config: Any) -> tuple[str, ...]:
    """Return the kinds of media that the processor takes but this model does not, such as audio for Gemma 4 31B."""
    missing = [kind for kind, one in MODALITIES.items() if getattr(config, one.tower_config, True) is None]
    return (*missing, *([] if config.model_type in _VIDEO_FAMILIES else ["video"]))


def frames_are_images(config: Any) -> bool:
    return config.model_type in ("smolvlm", "internvl")


def pads_videos(config: Any) -> bool:
    """Say whether its videos are [videos, frames, …], of which it would take a frame of padding for a real one."""
    return config.model_type == "llava_onevision"


def max_audio_samples(config: Any, processor: Any) -> int | None:
    """Return the number of samples after which the processor would cut a clip without a word."""
    extractor = getattr(processor, "feature_extractor", None)
    if extractor is None or config.model_type == "voxtral":  # which hears a long clip in several pieces
        return None
    limit = inspect.signature(extractor.__call__).parameters.get("max_length")  # Gemma's is only this default
    return getattr(extractor, "n_samples", None) or (limit.default if limit else None)


def token_types(model: Any, ids: Tensor, is_answer: Tensor) -> dict[str, Tensor]:
    """Return the per-token inputs that a family needs beside the ids. GPT-2 accepts them, but must not get them."""
    config = model.config
    if prompt_attends_both_ways(config):  # without this the answer would too
        return {"token_type_ids": is_answer.long()}
    if config.model_type == "gemma3":  # each image attends both ways
        return {"token_type_ids": (ids == config.image_token_id).long()}
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:  # M-RoPE places images on a grid
        is_video = ids == (getattr(config, "video_token_id", None) or -1)
        return {"mm_token_type_ids": (ids == config.image_token_id).long() + 2 * is_video}
    return {}


def has_mrope(config: Any) -> bool:
    """An image then takes fewer positions than tokens."""
    return "mrope_section" in (getattr(config.get_text_config(), "rope_parameters", None) or {})


def media_change_the_mask(model: Any) -> bool:
    """As where an image attends both ways. Such a model takes token types, and has no other use for them."""
    takes_types = {"token_type_ids", "mm_token_type_ids"} & inspect.signature(model.forward).parameters.keys()
    return bool(takes_types) and not has_mrope(model.config)


def token_types_after_prompt(config: Any, length: int) -> dict[str, Tensor]:
    """Return the token types of a row of text after a cached prefix. Its mask covers all `length` positions of both."""
    if config.model_type == "gemma4_unified":  # without any, it makes up types for the row alone
        return {"mm_token_type_ids": torch.zeros(1, length, dtype=torch.long)}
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
    if not getattr(text, "num_experts_per_tok", 0):  # a dense Granite 4 has the settings, with 0 experts
        return 0.0
    return getattr(text, "router_aux_loss_coef", None) or 0.0


def has_sliding_layers(config: Any) -> bool:
    return "sliding_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())


def has_lora_in_vllm(config: Any) -> bool:
    """These are the families that are known to lack it. For any other, the server itself will say."""
    return config.model_type not in ("gpt2", "qwen2_audio", "idefics2", "llava_onevision", "gemma3n")


def recurrent_layers(model: Any) -> list[nn.Module]:
    """Return the layers that carry a state along the row, of the kinds that are known to take it from a cache."""
    if not _layer_kinds_beside_attention(model):
        return []
    kinds = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Lfm2ShortConv", "GraniteMoeHybridMambaLayer")
    return [layer for layer in decoder(model).modules() if type(layer).__name__ in kinds]


def _layer_kinds_beside_attention(model: Any) -> set[str]:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return set(kinds) - {"full_attention", "sliding_attention", "attention"}


def why_not_shared(model: Any) -> str | None:
    """Return a reason that this model cannot share a prompt, where one is known without running it."""
    if transcribes(model.config):
        return "Whisper's answers share their clip, in rows of their own"
    if (other_layers := _layer_kinds_beside_attention(model)) and not recurrent_layers(model):
        kinds = ", ".join(sorted(other_layers)).replace("_", " ")
        return f"this model's {kinds} layers are recurrent, so packed answers would leak into each other"
    language = decoder(model)
    takes_positions = "position_ids" in inspect.signature(language.forward).parameters
    # A model that can use a fused kernel tells its attention function all that it does to the scores.
    can_be_fused = language._supports_sdpa or language._supports_flash_attn or language._supports_flex_attn
    is_plain = model.config.get_text_config()._attn_implementation in ("sdpa", "eager")
    if not (takes_positions and can_be_fused and is_plain and language._can_set_attn_implementation()):
        return "this model has attention code of its own, which cannot be told where each answer begins"
    return None


def why_not_sliced(model: Any) -> str | None:
    """Return a reason that several ranks cannot share this model's packed row."""
    if recurrent_layers(model):
        return "this model has layers that carry a state along the row, which one rank cannot hand to the next"
    return None


def long_rope_threshold(config: Any) -> int | None:
    """Return the length above which a sequence gets other rotary frequencies at all its positions, as in Phi-4-mini."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def is_within(key: str, module_paths: list[str]) -> bool:
    return f"{key}.".startswith(tuple(f"{path}." for path in module_paths))


def stop_ids(generation_config: Any, *more: int | None) -> set[int]:
    """Return the ids at which it stops, together with `more`."""
    configured = getattr(generation_config, "eos_token_id", None)
    listed = configured if isinstance(configured, list) else [configured]
    return {token for token in (*more, *listed) if token is not None}
