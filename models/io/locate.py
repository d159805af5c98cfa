"""Finding a named checkpoint, and what can be had from it without loading weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from transformers.utils import cached_file

from forktune.data.errors import InputError, first_line, nearest
from forktune.data.storage import digest, file_digest

_BASE_NOTE = "base_fingerprint.txt"
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*config.json", "*.py")


@dataclass(frozen=True)
class Checkpoint:
    base: str  # a hub id or an absolute folder, with full weights
    adapter: Path | None
    revision: str | None
    trust_remote_code: bool

    @property
    def folder(self) -> Path:
        """Where its own files are. For a hub model, a path that does not exist."""
        return self.adapter or Path(self.base)

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def config(self) -> Any:
        try:
            return transformers.AutoConfig.from_pretrained(self.base, **self.options)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.base} does not load as a model: {first_line(error)}") from None

    def base_fingerprint(self) -> str:
        """A hash of the weights' content. Call it once they have been downloaded."""
        return folder_fingerprint(Path(cached_file(self.base, "config.json", revision=self.revision)).parent)

    def fingerprint(self) -> str:
        return digest(self.base_fingerprint(), self.adapter and folder_fingerprint(self.adapter))


def folder_fingerprint(folder: Path) -> str:
    files = sorted({path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)})
    # Tokenizer and processor settings reach the caches through the ids and pixels that they give.
    own = [path for path in files if path.suffix != ".json" or path.name in ("config.json", "adapter_config.json")]
    return digest([(path.name, file_digest(path)) for path in own])


def find(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Checkpoint:
    """Resolve a hub id, a model or adapter folder, or a finished run."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise InputError(f"{name} is a folder, which has no revisions. Remove model.revision.")
        name = str((folder / "final" if (folder / "final").is_dir() and not is_model(folder) else folder).resolve())
    elif name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"The model folder {name} was not found. Paths are relative to {Path.cwd()}.")
    try:
        adapter = cached_file(
            name, "adapter_config.json", revision=revision, _raise_exceptions_for_missing_entries=False
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{name} is not a folder here, and was not found on the Hub: {first_line(error)}") from None
    if adapter is None:
        return Checkpoint(name, None, revision, trust_remote_code)
    settings = json.loads(Path(adapter).read_text(encoding="utf-8"))
    if settings.get("peft_type") != "LORA" or not settings.get("base_model_name_or_path"):
        raise InputError(f"{name} is not a LoRA adapter that names its base model. Merge it with peft first.")
    if not folder.is_dir():
        snapshot_download(name, revision=revision, ignore_patterns=["*/*"])
    _check_local_base(Path(adapter).parent, Path(settings["base_model_name_or_path"]))
    base = find(settings["base_model_name_or_path"], settings.get("revision"), trust_remote_code)
    if base.adapter is not None:
        raise InputError(f"The base of the adapter {name} is itself an adapter. Merge that one with peft first.")
    return Checkpoint(base.base, Path(adapter).parent, base.revision, trust_remote_code)


def is_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "adapter_config.json").exists()


def note_local_base(adapter: Path, base: Path) -> None:
    """A folder can be trained further or replaced, after which an adapter would still load onto it, and be wrong."""
    if base.is_dir():
        (adapter / _BASE_NOTE).write_text(folder_fingerprint(base), encoding="utf-8")


def _check_local_base(adapter: Path, base: Path) -> None:
    note = adapter / _BASE_NOTE
    if note.exists() and note.read_text(encoding="utf-8") != folder_fingerprint(base):
        raise InputError(
            f"The adapter {adapter} was trained on {base}, which has since moved or changed. Put the original back, "
            "or give its place as base_model_name_or_path in the adapter's adapter_config.json."
        )


def is_multimodal(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING


def model_class(config: Any) -> Any:
    return transformers.AutoModelForMultimodalLM if is_multimodal(config) else transformers.AutoModelForCausalLM


def load_processor(checkpoint: Checkpoint, settings: dict[str, Any], chat_template: str | None = None) -> Any:
    """Return a multimodal model's processor or a text model's tokenizer. An adapter's own comes before its base's."""
    loader = transformers.AutoProcessor if is_multimodal(checkpoint.config()) else transformers.AutoTokenizer
    source = checkpoint.folder if (checkpoint.folder / "tokenizer_config.json").exists() else checkpoint.base
    try:
        processor = loader.from_pretrained(source, **checkpoint.options)
        parts = [processor, *(getattr(processor, name) for name in getattr(processor, "get_attributes", list)())]
        known = {name for part in parts for name in dir(part) if not name.startswith("_")}
        for key in settings.keys() - known:  # transformers would ignore it
            raise InputError(f"model.processor.{key} is not a setting of this processor. {nearest(key, known):.200}")
        if settings:
            processor = loader.from_pretrained(source, **checkpoint.options, **settings)
    except ImportError as error:
        hint = "Qwen-VL's needs torchvision: pip install torchvision."
        raise InputError(f"The processor of {checkpoint.base} needs a package: {first_line(error)} {hint}") from None
    except OSError as error:
        raise InputError(f"{checkpoint.base} has no usable tokenizer or processor: {first_line(error)}") from None
    if chat_template is not None:
        if "{{" not in chat_template and "{%" not in chat_template:
            if not Path(chat_template).is_file():
                raise InputError(f"model.chat_template is neither Jinja text nor a file: {chat_template:.80}")
            chat_template = Path(chat_template).read_text(encoding="utf-8-sig")
        processor.chat_template = getattr(processor, "tokenizer", processor).chat_template = chat_template
    return processor
