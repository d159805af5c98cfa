"""Assemble a small Qwen2-Audio model from a Whisper encoder and a chat model: `python -m engine.assemble`."""

import copy
from pathlib import Path

import torch
import transformers

from forktune.data.errors import InputError
from forktune.models import families, untrained
from forktune.models.files import locate
from forktune.models.io.loading import load_merged, load_strict
from forktune.models.io.processors import load_processor

_AUDIO_TOKENS = ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
# Flattens each message's parts into the text that the language model's own template, which follows it, expects.
_FLATTEN_PARTS = (
    "{%- set flat = namespace(messages=[], text='') -%}"
    "{%- for message in messages -%}"
    "{%- set flat.text = message.content if message.content is string else '' -%}"
    "{%- for part in ([] if message.content is string else message.content) -%}"
    "{%- set flat.text = flat.text + (part.text if part.type == 'text' else '<|audio_bos|><|AUDIO|><|audio_eos|>') -%}"
    "{%- endfor -%}"
    "{%- set flat.messages = flat.messages + [dict(message, content=flat.text)] -%}"
    "{%- endfor -%}"
    "{%- set messages = flat.messages -%}"
)


def assemble(whisper_name: str, language_name: str, seconds: int, folder: Path) -> None:
    """Write the model and its processor. The projector between the two halves is new, and is marked as that."""
    torch.manual_seed(0)
    of_whisper, of_language = locate.find(whisper_name), locate.find(language_name)
    if of_whisper.config().model_type != "whisper":
        raise InputError(f"--encoder: {whisper_name} is not a Whisper model. Name one, such as openai/whisper-tiny.")
    if families.takes_media(of_language.config()):
        raise InputError(f"--language-model: {language_name} takes media already. Name a text model.")
    whisper = load_strict(transformers.WhisperModel, of_whisper, "a Whisper model", dtype=torch.float32)
    language = load_merged(of_language)
    tokenizer = load_processor(of_language, {})
    frames = 50 * seconds
    if not 0 < frames <= whisper.config.max_source_positions:
        raise InputError(f"--seconds must be from 1 to {whisper.config.max_source_positions // 50}.")
    if not isinstance(tokenizer.chat_template, str):
        raise InputError(f"{language_name} has no chat template. Choose an instruction-tuned model.")
    tokenizer.add_tokens(_AUDIO_TOKENS, special_tokens=True)
    if len(tokenizer) > language.config.vocab_size:
        language.resize_token_embeddings(len(tokenizer))
    processor = transformers.Qwen2AudioProcessor(
        transformers.WhisperFeatureExtractor(feature_size=whisper.config.num_mel_bins, chunk_length=seconds),
        tokenizer,
        chat_template=_FLATTEN_PARTS + tokenizer.chat_template,
    )
    shape = ("num_mel_bins", "d_model", "encoder_layers", "encoder_attention_heads", "encoder_ffn_dim")
    text_config = copy.deepcopy(language.config)
    text_config.tie_word_embeddings = False  # Qwen2-Audio has its own head
    config = transformers.Qwen2AudioConfig(
        audio_config=transformers.Qwen2AudioEncoderConfig(
            **{name: getattr(whisper.config, name) for name in shape}, max_source_positions=frames
        ),
        text_config=text_config,
        audio_token_index=processor.audio_token_id,
    )
    untrained.mark_projector(config)
    # For the model card, which must hold no local path.
    config.assembled_from = [name for name in (whisper_name, language_name) if not Path(name).expanduser().exists()]
    model = transformers.Qwen2AudioForConditionalGeneration(config)
    encoder = whisper.encoder.state_dict()
    encoder["embed_positions.weight"] = encoder["embed_positions.weight"][:frames]
    model.get_encoder(modality="audio").load_state_dict(encoder)
    model.get_decoder().load_state_dict(language.get_decoder().state_dict())
    model.get_output_embeddings().load_state_dict(language.get_output_embeddings().state_dict())
    model.generation_config = language.generation_config
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
