"""Tiny checkpoints of each family. Their weights are wide, since at the default scale a wrong mask hardly shows."""

from pathlib import Path

import tokenizers
import torch
import transformers as tf

from benchmarks import random_models
from benchmarks.random_models import Size, chat_template, text_settings, tokenizer, vision_settings
from tests.twins import TWINS

SIZE = Size()
# The special tokens of the templates in tests/templates.
MARKERS = ("<|turn|>", "<|body|>", "<|via|>", "<|close|>", "<|invoke|>", "<|said|>", "<|tool|>", "<muse>", "<mused>")
MEDIA_FAMILIES = ("llava", "idefics2", "idefics3", "paligemma", "gemma3", "qwen2_audio")


def text_model(kind, **settings):
    tokens = tokenizer(chat_template=chat_template())
    return kind(**text_settings(SIZE, tokens) | settings), tokens


def reasoning(kind, **settings):
    """Its template drops the reasoning of earlier turns."""
    template = (Path(__file__).parent / "templates/forgets_reasoning.jinja").read_text(encoding="utf-8")
    tokens = tokenizer(*MARKERS, words=["<think>", "</think>"], chat_template=template)
    return kind(**text_settings(SIZE, tokens) | settings), tokens


def pads_with_end():
    """As SmolLM2, it pads with the token that ends a turn."""
    tokens = tokenizer(pad_token="</s>", unk_token="<pad>", chat_template=chat_template())
    return tf.LlamaConfig(**text_settings(SIZE, tokens)), tokens


def gpt2():
    """No template, no BOS, absolute positions, dropout, and a pad that is the end-of-text token."""
    tokens = tokenizer(add_bos=False, pad_token="</s>")
    return tf.GPT2Config(vocab_size=len(tokens), n_embd=32, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2), tokens


def idefics2():
    tokens = tokenizer("<image>", "<fake_token_around_image>", "<end_of_utterance>")
    pictures = tf.Idefics2ImageProcessorPil(size={"shortest_edge": 16, "longest_edge": 32}, do_image_splitting=False)
    processor = tf.Idefics2Processor(pictures, tokens, image_seq_len=4, chat_template=chat_template("<image>"))
    resampler = {"n_latents": 4, "depth": 1, "n_heads": 4, "head_dim": 8}
    config = tf.Idefics2Config(
        text_config=tf.MistralConfig(**text_settings(SIZE, tokens)),
        vision_config=tf.Idefics2VisionConfig(**vision_settings(SIZE)),
        perceiver_config=tf.Idefics2PerceiverConfig(
            hidden_size=32, num_key_value_heads=2, **{f"resampler_{name}": value for name, value in resampler.items()}
        ),
        image_token_id=processor.image_token_id,
    )
    return config, processor


def idefics3():
    tokens = tokenizer("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>")
    edge = {"longest_edge": 32}
    pictures = tf.Idefics3ImageProcessorPil(size=edge, max_image_size=edge, do_image_splitting=False)
    processor = tf.Idefics3Processor(pictures, tokens, image_seq_len=4, chat_template=chat_template("<image>"))
    config = tf.Idefics3Config(
        text_config=tf.LlamaConfig(**text_settings(SIZE, tokens)),
        vision_config=tf.Idefics3VisionConfig(**vision_settings(SIZE)),
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return config, processor


def paligemma():
    """No template, and a prompt that attends both ways."""
    tokens, pictures = tokenizer("<image>", add_bos=False), tf.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    pictures.image_seq_length = 16
    processor = tf.PaliGemmaProcessor(pictures, tokens)
    config = tf.PaliGemmaConfig(
        text_config=tf.GemmaConfig(**text_settings(SIZE, tokens), head_dim=8),
        vision_config=tf.SiglipVisionConfig(**vision_settings(SIZE), vision_use_head=False),
        image_token_index=processor.image_token_id,
        vocab_size=len(tokens),
        projection_dim=32,
        hidden_size=32,
    )
    return config, processor


def gemma3():
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokens = tokenizer(*marks.values(), extra_special_tokens=marks)
    pictures = tf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = tf.Gemma3Processor(pictures, tokens, chat_template("<start_of_image>"), image_seq_length=4)
    layers = {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    config = tf.Gemma3Config(
        text_config=tf.Gemma3TextConfig(**text_settings(SIZE, tokens), **layers),
        vision_config=tf.SiglipVisionConfig(**vision_settings(SIZE), vision_use_head=False),
        mm_tokens_per_image=4,
        **{f"{name}_index": tokens.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    return config, processor


def qwen2_vl():
    """With a tokenizer alone, since its processor needs torchvision."""
    marks = ("image", "video", "vision_start", "vision_end")
    tokens = tokenizer(*(f"<{mark}>" for mark in marks))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = tf.Qwen2VLConfig(
        text_config=text_settings(SIZE, tokens) | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 4, "patch_size": 4},
        **{f"{mark}_token_id": tokens.convert_tokens_to_ids(f"<{mark}>") for mark in marks},
    )
    return config, tokens


def widen(model):
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "timm" not in name:  # Gemma 3n's tower is deep even when it is narrow
            torch.nn.init.normal_(parameter, std=0.2)


def large_keys():
    config, tokens = text_model(tf.Qwen2Config, hidden_size=128, num_attention_heads=2)
    config.rope_parameters["rope_theta"] = 1e6
    return config, tokens


def give_large_keys(model):
    """Biases as large as Qwen2.5's, on the slowest rotary channels."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.08)
        elif name.endswith(("q_proj.bias", "k_proj.bias")):
            weight.data.view(-1, 2, 32)[..., -1] = 170 if "k_proj" in name else 20


@torch.no_grad()
def enlarge(model):
    """Activations as large as published weights give, from values that bfloat16 holds.

    One channel of the residual stream is 4,096, which the norms' weights make up for. Where nothing norms or caps them,
    it gives a channel of each key the value 170, and of each query 20. Those are constant, so a sound pass stays near
    the truth, and one that rounds its scores does not.
    """
    widen(model)
    config, decoder = model.config.get_text_config(), model.get_decoder()
    if "rope_theta" in (config.rope_parameters or {}):
        config.rope_parameters["rope_theta"] = 1e15  # so that the last channel does not turn
    model.get_input_embeddings().weight[:, 0] = 4096
    root_mean_square = 4096 * getattr(config, "embedding_multiplier", 1) / config.hidden_size**0.5
    root_mean_square *= float(getattr(model.get_input_embeddings(), "embed_scale", 1))
    for name, layer in decoder.named_modules():
        reads_stream = "RMSNorm" in type(layer).__name__ and not name.endswith(("mamba.norm", "linear_attn.norm"))
        follows_a_layer = config.model_type == "gemma2" and ".post_" in name
        if reads_stream and len(layer.weight) == config.hidden_size and not follows_a_layer:
            scales = root_mean_square / 2 * (1 + torch.rand_like(layer.weight))
            scales[0] = config.hidden_size**-0.5 if "layers" in name else 0
            layer.weight.add_(scales - 1)  # Gemma's and Qwen3.5's start at 0, and are added to 1
        elif name.endswith("self_attn") and config.model_type in ("llama", "mistral", "gpt_oss", "granitemoehybrid"):
            for projection, value in ((layer.k_proj, 170), (layer.q_proj, 20)):
                last_channels = projection.weight.view(-1, layer.head_dim, config.hidden_size)[:, -1]
                last_channels.zero_()[:, 0] = value
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())


def write_classifier(folder):
    """Its vocabulary is not that of the language models."""
    tokens = tokenizer("<a>", "<b>", "<c>")
    config = tf.LlamaConfig(**text_settings(SIZE, tokens), id2label={0: "bad", 1: "good"})
    widen(model := tf.LlamaForSequenceClassification(config))
    model.save_pretrained(folder)
    tokens.save_pretrained(folder)


def write_clip(folder):
    tokens = tokenizer(model_input_names=["input_ids", "attention_mask"])
    text = SIZE.text.settings | {"vocab_size": len(tokens), "max_position_embeddings": 24, "eos_token_id": 2}
    widen(model := tf.SiglipModel(tf.SiglipConfig(text_config=text, vision_config=vision_settings(SIZE))))
    model.logit_scale.data.fill_(2.0)
    model.save_pretrained(folder)
    tf.SiglipProcessor(tf.SiglipImageProcessorPil(size={"height": 32, "width": 32}), tokens).save_pretrained(folder)


def write_whisper(folder):
    """It hears two seconds. As in the published ones, its own tokens all come after the end of a text."""
    languages, tasks = ("en", "zh", "de"), ("translate", "transcribe")
    own = ["startoftranscript", *languages, *tasks, "startofprev", "nospeech", "notimestamps", "0.00"]
    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    tokens = tf.WhisperTokenizer({word: number for number, word in enumerate(words)}, [], pad_token="<|endoftext|>")
    tokens.add_tokens([f"<|{name}|>" for name in own], special_tokens=True)
    ids = {name: tokens.convert_tokens_to_ids(f"<|{name}|>") for name in own}
    ends = {f"{name}_token_id": tokens.eos_token_id for name in ("pad", "bos", "eos")}
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    stack = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    stacks = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in stack.items()}
    positions = {"max_source_positions": 100, "max_target_positions": 64}
    config = tf.WhisperConfig(vocab_size=len(tokens), d_model=32, **stacks, **positions, **ends)
    widen(model := tf.WhisperForConditionalGeneration(config))
    model.generation_config = tf.GenerationConfig(
        suppress_tokens=[1, 2, 7],
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in languages},
        task_to_id={task: ids[task] for task in tasks},
        no_timestamps_token_id=ids["notimestamps"],
        **ends,
    )
    model.save_pretrained(folder)
    tf.WhisperProcessor(tf.WhisperFeatureExtractor(chunk_length=2), tokens).save_pretrained(folder)


_LANGUAGE_MODELS = {
    "llama": lambda: random_models.llama(SIZE),
    "llava": lambda: random_models.llava(SIZE),
    "qwen2_audio": lambda: random_models.qwen2_audio(SIZE),
    "reasoning": lambda: reasoning(tf.LlamaConfig),
    "reasoning_window": lambda: reasoning(tf.MistralConfig, sliding_window=9),
    "dropout": lambda: text_model(tf.LlamaConfig, attention_dropout=0.5),
    "deep": lambda: text_model(tf.LlamaConfig, num_hidden_layers=10),  # more blocks than dynamo keeps graphs
    "wider": lambda: text_model(tf.LlamaConfig, hidden_size=64, intermediate_size=128),  # 4-bit blocks hold 64
    "mistral": lambda: text_model(tf.MistralConfig, sliding_window=5),
    "gemma2": lambda: text_model(tf.Gemma2Config, head_dim=8, sliding_window=5, final_logit_softcapping=2.0),
    "mixtral": lambda: text_model(tf.MixtralConfig, num_local_experts=4, router_aux_loss_coef=0.1),
    "lfm2": lambda: text_model(tf.Lfm2Config, layer_types=["conv", "full_attention"]),
    "lfm2_with_biases": lambda: text_model(tf.Lfm2Config, layer_types=["conv", "full_attention"], conv_bias=True),
    "bloom": lambda: (tf.BloomConfig(vocab_size=262, hidden_size=32, n_head=4), tokenizer()),
    **{build.__name__: build for build in (gpt2, pads_with_end, idefics2, idefics3, paligemma, gemma3, qwen2_vl)},
    **{name: twin.build for name, twin in TWINS.items()},
}


def write(name, folder):
    if name == "large_keys":
        random_models.write(large_keys(), folder, give_large_keys)
    elif name.startswith("enlarged_"):
        random_models.write(_LANGUAGE_MODELS[name.removeprefix("enlarged_")](), folder, enlarge)
    elif name in _LANGUAGE_MODELS:
        random_models.write(_LANGUAGE_MODELS[name](), folder, widen)
    else:
        torch.manual_seed(0)
        {"classifier": write_classifier, "clip": write_clip, "whisper": write_whisper}[name](folder)
