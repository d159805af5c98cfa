"""Models with random weights, and their processors, built offline: large for benchmarks, tiny for tests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers as tf

# A config, and the processor or tokenizer that goes with it.
Parts = tuple[Any, Any]


@dataclass(frozen=True)
class Stack:
    width: int
    feed_forward: int
    layers: int
    heads: int

    @property
    def settings(self) -> dict[str, int]:
        names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        return dict(zip(names, vars(self).values(), strict=True))


@dataclass(frozen=True)
class Size:
    text: Stack = Stack(32, 64, 2, 4)
    key_value_heads: int = 2
    vocabulary: int = 0  # at least the tokenizer's
    vision: Stack = Stack(32, 64, 2, 4)
    image: int = 32
    patch: int = 8
    audio: Stack = Stack(32, 64, 2, 4)
    seconds: int = 2
    words: Sequence[str] = ()  # these are one token each; all other text is a token a byte


def chat_template(media: str = "") -> str:
    """Return a template that writes `media` for each part that is not text."""
    return (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}" + media + "{% endif %}"
        "{% endfor %}{% endif %}{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def tokenizer(*more_special: str, words: Sequence[str] = (), add_bos: bool = True, **options: Any) -> Any:
    special = ["<pad>", "<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>", *more_special]
    vocabulary = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special)
    core.add_tokens(list(words))
    if add_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", "<s> $A $B:1", [("<s>", 1)])
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, **named | options)


def text_settings(size: Size, tokens: Any) -> dict[str, Any]:
    """Call this once the processor is built, since some add tokens."""
    ids = {f"{name}_token_id": getattr(tokens, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    shape = {"num_key_value_heads": size.key_value_heads, "vocab_size": max(size.vocabulary, len(tokens))}
    return size.text.settings | ids | shape | {"max_position_embeddings": 16384}


def vision_settings(size: Size) -> dict[str, Any]:
    return size.vision.settings | {"image_size": size.image, "patch_size": size.patch}


def llama(size: Size) -> Parts:
    tokens = tokenizer(words=size.words, chat_template=chat_template())
    return tf.LlamaConfig(**text_settings(size, tokens)), tokens


def qwen3_5(size: Size) -> Parts:
    """Three layers of the gated delta rule to each of attention, with heads in the proportions of Qwen3.5 0.8B."""
    tokens = tokenizer(words=size.words, chat_template=chat_template())
    head_size = 2 * size.text.width // size.text.heads
    linear = {f"linear_num_{part}_heads": 2 * size.text.heads for part in ("key", "value")}
    linear |= {f"linear_{part}_head_dim": head_size // 2 for part in ("key", "value")}
    kinds = ["linear_attention" if left % 4 else "full_attention" for left in reversed(range(size.text.layers))]
    settings = {"head_dim": head_size, "layer_types": kinds, "tie_word_embeddings": True}
    return tf.Qwen3_5TextConfig(**text_settings(size, tokens), **linear, **settings), tokens


def llava(size: Size) -> Parts:
    tokens = tokenizer("<image>", words=size.words)
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessorPil(size={"shortest_edge": size.image}, crop_size=size.image),
        tokens,
        patch_size=size.patch,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,  # CLIP's class token
        chat_template=chat_template("<image>"),
    )
    config = tf.LlavaConfig(
        text_config=tf.LlamaConfig(**text_settings(size, tokens)),
        vision_config=tf.CLIPVisionConfig(**vision_settings(size)),
        image_token_index=processor.image_token_id,
        image_seq_length=(size.image // size.patch) ** 2,
    )
    return config, processor


def qwen2_audio(size: Size) -> Parts:
    tokens = tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>", words=size.words, add_bos=False)
    processor = tf.Qwen2AudioProcessor(
        tf.WhisperFeatureExtractor(feature_size=80, chunk_length=size.seconds),
        tokens,
        chat_template=chat_template("<|audio_bos|><|AUDIO|><|audio_eos|>"),
    )
    encoder = tf.Qwen2AudioEncoderConfig(
        num_mel_bins=80,
        d_model=size.audio.width,
        encoder_ffn_dim=size.audio.feed_forward,
        encoder_layers=size.audio.layers,
        encoder_attention_heads=size.audio.heads,
        max_source_positions=50 * size.seconds,
    )
    text = tf.Qwen2Config(**text_settings(size, tokens))
    return tf.Qwen2AudioConfig(
        audio_config=encoder, text_config=text, audio_token_index=processor.audio_token_id
    ), processor


def write(
    parts: Parts, folder: Path, adjust: Callable[[Any], None] | None = None, device: str = "cpu", dtype: Any = None
) -> str:
    """Save a seeded model with its processor, and return the folder."""
    config, processor = parts
    multimodal = type(config) in tf.MODEL_FOR_MULTIMODAL_LM_MAPPING
    torch.manual_seed(0)
    with torch.device(device):
        model = (tf.AutoModelForMultimodalLM if multimodal else tf.AutoModelForCausalLM).from_config(
            config, dtype=dtype
        )
    if adjust:
        adjust(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
