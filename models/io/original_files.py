"""Giving an export the base model's own config, tokenizer and processor files, wherever they mean the same as ours.

transformers 5 writes these in forms that version 4 refuses or, worse, misreads: it takes the default `rope_theta`.
Converters and servers often pin such a version, and they can all read what the model's makers published.
"""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

from forktune.data.rendering.backend import tokenizer_of
from forktune.models.files.locate import ModelLocation, optional_file
from forktune.models.io.processors import load_processor

_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt",
    "merges.txt", "added_tokens.json", "special_tokens_map.json",
)  # fmt: skip
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_NOT_SETTINGS = ("_name_or_path", "transformers_version")


def restore(original: ModelLocation, folder: Path) -> list[str]:
    """Return the parts of the exported `folder` that differ from the original's, and so stay in today's form."""
    exported = ModelLocation(str(folder), None, None, original.trust_remote_code)
    ours = load_processor(exported, {})
    theirs = load_processor(original, {})
    our_tokenizer = tokenizer_of(ours)
    rewritten = [] if _restore_config(original, exported) else ["config"]

    if _tokenizer_settings(our_tokenizer) == _tokenizer_settings(tokenizer_of(theirs)):
        _copy(_TOKENIZER_FILES, original, folder)
        _drop_other_template(folder / "tokenizer_config.json", our_tokenizer.chat_template)
    else:
        rewritten.append("tokenizer")
    if ours is not our_tokenizer:
        if _processor_settings(ours) == _processor_settings(theirs):
            _copy(_PROCESSOR_FILES, original, folder)
        else:
            rewritten.append("processor")
    return rewritten


def _restore_config(original: ModelLocation, exported: ModelLocation) -> bool:
    """Write the original file with only the values that have changed, such as the dtype, if that reads as ours does."""
    path = exported.folder / "config.json"
    our_text = path.read_text(encoding="utf-8")
    wanted = exported.config().to_dict()
    settings = json.loads((original.base_folder() / "config.json").read_text(encoding="utf-8"))
    if settings.get("model_type") != wanted["model_type"]:
        return False
    _apply_changes(settings, original.config().to_dict(), wanted)
    _write_json(path, settings)
    read_again = dataclasses.replace(exported).config()  # a location keeps the config that it has read
    if _settings_of(read_again.to_dict()) == _settings_of(wanted):
        return True
    path.write_text(our_text, encoding="utf-8")
    return False


def _apply_changes(settings: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    for key in before.keys() - after.keys():
        settings.pop(key, None)
    for key, value in _settings_of(after).items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(settings.get(key), dict):
            _apply_changes(settings[key], before[key], value)
        elif key == "text_config" and key not in settings and before.get(key):  # Qwen2-VL's keys are at the top
            _apply_changes(settings, before[key], value)
        elif value != _settings_of(before).get(key):
            settings[key] = value
    if "torch_dtype" in settings and "dtype" in settings:  # its name before transformers 4.56
        settings["torch_dtype"] = settings["dtype"]


def _settings_of(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _settings_of(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _NOT_SETTINGS
    }


def _tokenizer_settings(tokenizer: Any) -> tuple[Any, ...]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = tokenizer.get_vocab() if backend is None else json.loads(backend.to_str())
    rules = rules | {"padding": None, "truncation": None}  # each call sets these
    of_whisper = [getattr(tokenizer, name, None) for name in ("language", "task")]
    return rules, tokenizer.special_tokens_map, tokenizer.model_max_length, tokenizer.padding_side, of_whisper


def _processor_settings(processor: Any) -> dict[str, Any]:
    return json.loads(processor.to_json_string())


def _drop_other_template(path: Path, template: Any) -> None:
    """Ours is in chat_template.jinja, but some readers look in the tokenizer's config first."""
    settings = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    if settings.get("chat_template", template) != template:
        del settings["chat_template"]
        _write_json(path, settings)


def _copy(names: tuple[str, ...], original: ModelLocation, folder: Path) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
        source = optional_file(original.base, name, original.revision)
        if source is not None:
            shutil.copyfile(source, folder / name)


def _write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
