"""Tiny twins of today's families: each has its family's real classes and odd settings, with our own small template."""

import base64
import functools
import importlib.util
import json
import os
from collections.abc import Callable
from typing import NamedTuple

import pytest
import transformers as tf

from benchmarks.random_models import Size, text_settings, tokenizer, vision_settings

SIZE = Size()


class Twin(NamedTuple):
    build: Callable  # returns a config and a processor
    media: tuple[str, ...] = ()
    layout: str = "shared"
    needs: tuple[str, ...] = ()  # packages

    @property
    def missing(self):
        return [package for package in self.needs if importlib.util.find_spec(package) is None]

    def skip_unless_installed(self):
        missing = self.missing
        if os.environ.get("FORKTUNE_TEST_EXTRAS"):  # in the second environment of .ci/run
            assert not missing, f"{missing} should be installed"
            if not self.needs:
                pytest.skip("the first environment tests it")
        if missing:
            pytest.skip(f"needs {' and '.join(missing)}")


def template(image="", audio="", video=None):
    of_video = "" if video is None else "{% elif part.type == 'video' %}" + video
    return (
        "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% elif part.type == 'audio' %}" + audio
        + of_video + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ eos_token }}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )  # fmt: skip


def text(tokens, **settings):
    return text_settings(SIZE, tokens) | settings


def language_model(kind, **settings):
    def build():
        tokens = tokenizer(chat_template=template())
        return getattr(tf, f"{kind}Config")(**text(tokens, **settings)), tokens

    return build


def ids_of(tokens, suffix="_id", **marks):
    return {name + suffix: tokens.convert_tokens_to_ids(mark) for name, mark in marks.items()}


WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
TWO_WINDOWS = WINDOW | {"num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2}
M_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
LONG_ROPE_THRESHOLD = 20  # the generated rows lie on both sides of it
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.0, 1.0],
    "long_factor": [2.0, 4.0, 30.0],
    "original_max_position_embeddings": LONG_ROPE_THRESHOLD,
}
QWEN_3_5 = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": M_ROPE | {"mrope_interleaved": True, "partial_rotary_factor": 0.5},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GRANITE_4 = {"logits_scaling": 4.0, "shared_intermediate_size": 32, "mamba_n_heads": 4, "mamba_d_state": 8}
GEMMA_3N = TWO_WINDOWS | {
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "laurel_rank": 4,
    "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
}
GEMMA_4 = TWO_WINDOWS | {"global_head_dim": 16, "final_logit_softcapping": 30.0}
GEMMA_4_SMALL = GEMMA_4 | {
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 320,
    "use_double_wide_mlp": True,
}
GEMMA_4_LARGE = GEMMA_4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}

QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 4, "patch_size": 4}
QWEN_2_5_TOWER = QWEN_TOWER | {"out_hidden_size": 32, "window_size": 16, "fullatt_block_indexes": [1]}
QWEN_3_TOWER = QWEN_TOWER | {"out_hidden_size": 32, "num_position_embeddings": 16}


def qwen_pictures():
    return tf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})


QWEN_VIDEOS = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}


def qwen_vl(kind, processor_kind, video_kind, tower, **settings):
    marks = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    tokens = tokenizer(*marks.values())
    processor = getattr(tf, f"{processor_kind}Processor")(
        qwen_pictures(),
        tokens,
        getattr(tf, f"{video_kind}VideoProcessor")(**QWEN_VIDEOS),
        chat_template=template(
            "<|vision_start|><|image_pad|><|vision_end|>", "", "<|vision_start|><|video_pad|><|vision_end|>"
        ),
    )
    text_config = text(tokens, **{"rope_parameters": dict(M_ROPE)} | settings)
    return getattr(tf, f"{kind}Config")(
        text_config=text_config, vision_config=tower, **ids_of(tokens, **marks)
    ), processor


def qwen2_5_omni_thinker():
    marks = {f"{kind}_token": f"<|{kind.upper()}|>" for kind in ("image", "audio", "video")}
    borders = {f"{kind}_{end}_token": f"<|{kind}_{end}|>" for kind in ("vision", "audio") for end in ("bos", "eos")}
    tokens = tokenizer(*marks.values(), *borders.values(), extra_special_tokens=marks | borders)
    processor = tf.Qwen2_5OmniProcessor(
        qwen_pictures(),
        tf.Qwen2VLVideoProcessor(**QWEN_VIDEOS),
        tf.WhisperFeatureExtractor(feature_size=80, chunk_length=2),
        tokens,
        chat_template=template(
            "<|vision_bos|><|IMAGE|><|vision_eos|>",
            "<|audio_bos|><|AUDIO|><|audio_eos|>",
            "<|vision_bos|><|VIDEO|><|vision_eos|>",
        ),
    )
    encoder = {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 64, "d_model": 32}
    config = tf.Qwen2_5OmniThinkerConfig(
        text_config=text(tokens, rope_parameters=dict(M_ROPE), tie_word_embeddings=False),
        vision_config=QWEN_2_5_TOWER,
        audio_config=encoder | {"num_mel_bins": 80, "n_window": 20, "output_dim": 32},
        **ids_of(tokens, "_index", **marks),
        **ids_of(tokens, audio_start_token="<|audio_bos|>", audio_end_token="<|audio_eos|>"),
        **ids_of(tokens, vision_start_token="<|vision_bos|>", vision_end_token="<|vision_eos|>"),
    )
    return config, processor


def qwen2_5_omni():
    """As it is published: the thinker is a part of a larger model."""
    thinker, processor = qwen2_5_omni_thinker()
    return tf.Qwen2_5OmniConfig(thinker_config=thinker.to_dict(), enable_audio_output=False), processor


def gemma4_processor(kind):
    marks = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    marks |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokens = tokenizer(*marks.values(), "<|video|>", extra_special_tokens=marks)
    processor = getattr(tf, f"{kind}Processor")(
        getattr(tf, f"{kind}AudioFeatureExtractor")(),
        getattr(tf, f"{kind}ImageProcessor")(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2),
        tokens,
        getattr(tf, f"{kind}VideoProcessor")(),
        chat_template=template("<|image|>", "<|audio|>"),
    )
    return processor, ids_of(tokens, image_token="<|image|>", audio_token="<|audio|>", video_token="<|video|>")


def gemma4(hears, **settings):
    processor, media_ids = gemma4_processor("Gemma4")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    patches = {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 128}
    conformer = {"num_attention_heads": 4, "output_proj_dims": 32, "subsampling_conv_channels": [128, 8]}
    config = tf.Gemma4Config(
        text_config=text(processor.tokenizer, **settings),
        vision_config=SIZE.vision.settings | heads | patches,
        audio_config={"hidden_size": 32, "num_hidden_layers": 2, **conformer} if hears else None,
        **media_ids,
    )
    return config, processor


def gemma4_without_towers():
    processor, media_ids = gemma4_processor("Gemma4Unified")
    config = tf.Gemma4UnifiedConfig(
        text_config=text(processor.tokenizer, **GEMMA_4_LARGE),
        vision_config={"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32},
        audio_config={},
        **media_ids,
    )
    return config, processor


def gemma3n():
    """The last ids of its vocabulary belong to the two towers."""
    starts = {"boi_token": "<start_of_image>", "boa_token": "<start_of_audio>"}
    of_towers = {"eoi_token": "<end_of_image>", "image_token": "<image>", "eoa_token": "<end_of_audio>"}
    of_towers["audio_token"] = "<audio>"
    tokens = tokenizer(*starts.values(), extra_special_tokens=starts | of_towers)
    first = len(tokens) - len(of_towers)
    assert tokens.convert_tokens_to_ids(list(of_towers.values())) == list(range(first, len(tokens)))
    processor = tf.Gemma3nProcessor(
        tf.Gemma3nAudioFeatureExtractor(),
        tf.SiglipImageProcessorPil(size={"height": 64, "width": 64}),
        tokens,
        chat_template=template("<image>", "<audio>"),
        audio_seq_length=8,
    )
    conformer = {"conf_num_hidden_layers": 1, "conf_num_attention_heads": 4, "sscp_conv_channel_size": [8, 8]}
    config = tf.Gemma3nConfig(
        text_config=text(tokens, **GEMMA_3N, vocab_size_per_layer_input=first),
        vision_config={"vocab_offset": first, "vocab_size": 2, "model_args": {"channel_multiplier": 0.1}},
        audio_config={"vocab_offset": first + 2, "vocab_size": 2, "hidden_size": 32, **conformer},
        audio_soft_tokens_per_image=8,
        **ids_of(tokens, **starts, **of_towers),
    )
    return config, processor


GRIDS = [[32, 32], [32, 64], [64, 32], [64, 64]]
SQUARE = {"height": 32, "width": 32}


def llava_next():
    tokens = tokenizer("<image>")
    processor = tf.LlavaNextProcessor(
        tf.LlavaNextImageProcessorPil(size={"shortest_edge": 32}, crop_size=32, image_grid_pinpoints=GRIDS),
        tokens,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>"),
    )
    config = tf.LlavaNextConfig(
        text_config=tf.MistralConfig(**text(tokens)),
        vision_config=tf.CLIPVisionConfig(**vision_settings(SIZE)),
        image_grid_pinpoints=GRIDS,
        image_token_index=processor.image_token_id,
    )
    return config, processor


def llava_onevision():
    tokens = tokenizer("<image>", "<video>")
    processor = tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=GRIDS),
        tokens,
        tf.LlavaOnevisionVideoProcessor(size=SQUARE),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=template("<image>", video="<video>"),
    )
    config = tf.LlavaOnevisionConfig(
        text_config=tf.Qwen2Config(**text(tokens)),
        vision_config=tf.SiglipVisionConfig(**vision_settings(SIZE), vision_use_head=False),
        image_grid_pinpoints=GRIDS,
        **ids_of(tokens, "_index", image_token="<image>", video_token="<video>"),
    )
    return config, processor


def internvl():
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    marks["video_token"] = "<video>"
    tokens = tokenizer(*marks.values(), extra_special_tokens=marks)
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=SQUARE, max_patches=3),
        tokens,
        tf.InternVLVideoProcessor(size=SQUARE),
        image_seq_length=4,
        chat_template=template("<IMG_CONTEXT>", video="<video>"),
    )
    config = tf.InternVLConfig(
        text_config=tf.Qwen2Config(**text(tokens)),
        vision_config=SIZE.vision.settings | {"image_size": [32, 32], "patch_size": [8, 8]},
        image_token_id=processor.image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    return config, processor


def smolvlm():
    """As the published one's, its template has no place for a video."""
    tokens = tokenizer("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>")
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    pictures = tf.SmolVLMImageProcessor(**sizes, do_image_splitting=False)
    processor = tf.SmolVLMProcessor(pictures, tokens, tf.SmolVLMVideoProcessor(**sizes), 4, template("<image>"))
    config = tf.SmolVLMConfig(
        text_config=tf.LlamaConfig(**text(tokens)),
        vision_config=vision_settings(SIZE),
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return config, processor


def mistral3():
    tokens = tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    pictures = tf.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4)
    processor = tf.PixtralProcessor(
        pictures, tokens, patch_size=4, spatial_merge_size=2, chat_template=template("[IMG]")
    )
    config = tf.Mistral3Config(
        text_config=tf.MistralConfig(**text(tokens)),
        vision_config=tf.PixtralVisionConfig(**vision_settings(SIZE) | {"patch_size": 4, "head_dim": 8}),
        image_token_index=processor.image_token_id,
    )
    return config, processor


def write_tekken(folder, **more):
    """Write a tokenizer of single bytes in Mistral's own format, with its special tokens at their published ids."""
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]
    special += ["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"]
    special += ["[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"]
    special += [f"<SPECIAL_{rank}>" for rank in range(20, 24)] + ["[AUDIO]", "[BEGIN_AUDIO]", "[TRANSCRIBE]"]
    sizes = {"num_vocab_tokens": 256, "default_num_special_tokens": len(special)}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": "v7", "default_vocab_size": 256 + len(special), **sizes},
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(special)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken | more))


class TekkenFiles(NamedTuple):
    """Saves a tekken.json, and a feature extractor if it has one, as Mistral publishes them."""

    extractor: object = None

    def save_pretrained(self, folder):
        if self.extractor is None:
            return write_tekken(folder)
        spectrogram = {"num_mel_bins": self.extractor.feature_size, "hop_length": 160, "window_size": 400}
        audio = {"sampling_rate": 16000, "frame_rate": 12.5, "chunk_length_s": 30.0}
        write_tekken(folder, audio=audio | {"audio_encoding_config": spectrogram})
        return self.extractor.save_pretrained(folder)


TEKKEN_TEXT = SIZE.text.settings | {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 283}


def voxtral():
    """Its projector takes four of the encoder's frames at a time."""
    encoder = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = tf.VoxtralConfig(audio_config=encoder | {"num_mel_bins": 8}, text_config=TEKKEN_TEXT, audio_token_id=24)
    return config, TekkenFiles(tf.WhisperFeatureExtractor(feature_size=8))


PICTURES = ("image",)
BOTH = ("image", "audio")
TORCHVISION = ("torchvision",)
partial = functools.partial

TWINS = {
    "llama3": Twin(language_model("Llama", tie_word_embeddings=True, rope_parameters=LLAMA_3_ROPE)),
    "qwen3": Twin(language_model("Qwen3", head_dim=16)),
    "qwen3_moe": Twin(language_model("Qwen3Moe", head_dim=16, **EXPERTS)),
    "qwen2_moe": Twin(language_model("Qwen2Moe", shared_expert_intermediate_size=32, mlp_only_layers=[0], **EXPERTS)),
    "qwen3_5_text": Twin(language_model("Qwen3_5Text", **QWEN_3_5)),
    "gpt_oss": Twin(language_model("GptOss", num_local_experts=4, num_experts_per_tok=2, **WINDOW)),
    "phi4": Twin(language_model("Phi3")),
    "phi4_mini": Twin(
        language_model(
            "Phi3",
            rope_parameters=LONG_ROPE,
            original_max_position_embeddings=LONG_ROPE_THRESHOLD,
            tie_word_embeddings=True,
        )
    ),
    "granite": Twin(
        language_model(
            "Granite", logits_scaling=4.0, embedding_multiplier=3.0, residual_multiplier=0.5, attention_multiplier=0.2
        )
    ),
    "granite4_dense": Twin(
        language_model(
            "GraniteMoeHybrid",
            layer_types=["attention", "attention"],
            position_embedding_type="rope",
            num_local_experts=0,
            num_experts_per_tok=0,
            router_aux_loss_coef=0.01,
            **GRANITE_4,
        )
    ),
    "granite4_hybrid": Twin(
        language_model(
            "GraniteMoeHybrid",
            layer_types=["mamba", "attention"],
            num_local_experts=4,
            mamba_chunk_size=16,
            **GRANITE_4,
        ),
    ),
    "olmo2": Twin(language_model("Olmo2")),
    "olmo3": Twin(language_model("Olmo3", **WINDOW)),
    "gemma3_text": Twin(language_model("Gemma3Text", **WINDOW)),
    "gemma3n_text": Twin(language_model("Gemma3nText", **GEMMA_3N, vocab_size_per_layer_input=300)),
    "gemma4_text": Twin(language_model("Gemma4Text", **GEMMA_4_SMALL)),
    "qwen2_vl_whole": Twin(
        partial(qwen_vl, "Qwen2VL", "Qwen2VL", "Qwen2VL", QWEN_TOWER | {"embed_dim": 32}), PICTURES, needs=TORCHVISION
    ),
    "qwen2_5_vl": Twin(
        partial(qwen_vl, "Qwen2_5_VL", "Qwen2_5_VL", "Qwen2VL", QWEN_2_5_TOWER), PICTURES, needs=TORCHVISION
    ),
    "qwen3_vl": Twin(
        partial(qwen_vl, *["Qwen3VL"] * 3, QWEN_3_TOWER | {"deepstack_visual_indexes": [0, 1]}, head_dim=8),
        PICTURES,
        needs=TORCHVISION,
    ),
    "qwen3_5": Twin(
        partial(qwen_vl, "Qwen3_5", "Qwen3VL", "Qwen3VL", QWEN_3_TOWER, **QWEN_3_5), PICTURES, needs=TORCHVISION
    ),
    "qwen2_5_omni": Twin(qwen2_5_omni, BOTH, needs=TORCHVISION),
    "qwen2_5_omni_thinker": Twin(qwen2_5_omni_thinker, BOTH, needs=TORCHVISION),
    "gemma4_e2b": Twin(partial(gemma4, True, **GEMMA_4_SMALL), BOTH, needs=TORCHVISION),
    "gemma4_12b": Twin(gemma4_without_towers, BOTH, needs=TORCHVISION),
    "gemma4_31b": Twin(
        partial(gemma4, False, **GEMMA_4_LARGE, hidden_size_per_layer_input=0), PICTURES, needs=TORCHVISION
    ),
    "gemma3n": Twin(gemma3n, BOTH, needs=("torchvision", "timm")),
    "llava_next": Twin(llava_next, PICTURES),
    "llava_onevision": Twin(llava_onevision, PICTURES, needs=TORCHVISION),
    "internvl": Twin(internvl, PICTURES, needs=TORCHVISION),
    "smolvlm": Twin(smolvlm, PICTURES, needs=("torchvision", "num2words")),
    "mistral3": Twin(mistral3, PICTURES, needs=TORCHVISION),
    "mistral_tekken": Twin(lambda: (tf.MistralConfig(**TEKKEN_TEXT), TekkenFiles()), needs=("mistral_common",)),
    "voxtral": Twin(voxtral, ("audio",), needs=("mistral_common",)),
}
