"""Finding a named model, and what can be had from it without loading weights."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError
from transformers.utils import cached_file

from forktune.data.cache import Dependencies
from forktune.data.errors import InputError, first_line
from forktune.data.storage import digest, read_json
from forktune.migration import fingerprints as migrated_fingerprints
from forktune.models import families
from forktune.models.io import fingerprints
from forktune.models.io.names import REWARD_HEAD_FILE, is_model

_BASE_NOTE = "base_fingerprint.txt"
_STORED_FINGERPRINTS = (fingerprints.of_model, migrated_fingerprints.of_model)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class ModelLocation:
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

    @property
    def reward_head(self) -> Path | None:
        """The head's file, if this is a reward model that Forktune trained."""
        path = self.folder / REWARD_HEAD_FILE
        return path if path.exists() else None

    def config(self) -> Any:
        """Return a copy, which the caller may change."""
        return copy.deepcopy(self._config)

    @functools.cached_property
    def _config(self) -> Any:
        try:
            config = transformers.AutoConfig.from_pretrained(self.base, **self.options)
        except (OSError, ValueError) as error:
            _check_access(self.base, error)
            raise InputError(f"{self.base} does not load as a model: {first_line(error)}") from None
        return families.text_answering_part(config)

    def stop_ids(self) -> tuple[int, ...]:
        """Return the ids at which the loaded model's generation config will stop."""
        try:
            generation = transformers.GenerationConfig.from_pretrained(self.base, revision=self.revision)
        except OSError:  # it has no file of its own
            generation = transformers.GenerationConfig.from_model_config(self.config())
        configured = generation.eos_token_id
        listed = configured if isinstance(configured, list) else [configured]
        return tuple(token for token in listed if token is not None)

    def without_adapter(self) -> "ModelLocation":
        return dataclasses.replace(self, adapter=None)

    def dependencies(self) -> Dependencies:
        """Return digests of the files that decide what the model computes. Call this once they are downloaded."""
        picture_settings = [self._base_file(name) for name in _PROCESSOR_FILES]
        if self.adapter is not None:
            picture_settings += [self.adapter / name for name in _PROCESSOR_FILES]
        settings = fingerprints.of_files(path for path in picture_settings if path is not None and path.exists())
        return Dependencies({"weights": self.fingerprint(), "processor settings": settings})

    def fingerprint(self, of_folder: Callable[[Path], str] = fingerprints.of_model) -> str:
        """Hash the weights, the config and any code that is loaded with them."""
        config_file = self._base_file("config.json")
        assert config_file is not None
        if self.trust_remote_code:  # a snapshot gets each module when it is first used, and must not change by that
            for module in fingerprints.named_modules(config_file):
                self._base_file(module)
        return digest(of_folder(config_file.parent), self.adapter and of_folder(self.adapter))

    def has_fingerprint(self, stored: str | None) -> bool:
        return any(stored == self.fingerprint(of_folder) for of_folder in _STORED_FINGERPRINTS)

    def _base_file(self, name: str) -> Path | None:
        found = cached_file(
            self.base,
            name,
            revision=self.revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return found and Path(found)


def find(name: str, revision: str | None = None, trust_remote_code: bool = False) -> ModelLocation:
    """Resolve a hub id, a model or adapter folder, or a finished run."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise InputError(f"{name} is a folder, which has no revisions. Remove model.revision.")
        is_run = (folder / "final").is_dir() and not is_model(folder)
        name = str((folder / "final" if is_run else folder).resolve())
    elif name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"The model folder {name} was not found. Paths are relative to {Path.cwd()}.")
    try:
        adapter = cached_file(
            name, "adapter_config.json", revision=revision, _raise_exceptions_for_missing_entries=False
        )
    except (OSError, ValueError) as error:
        _check_access(name, error)
        raise InputError(f"{name} is not a folder here, and was not found on the Hub: {first_line(error)}") from None
    if adapter is None:
        return ModelLocation(name, None, revision, trust_remote_code)

    settings = read_json(Path(adapter))
    if settings.get("peft_type") != "LORA" or not settings.get("base_model_name_or_path"):
        raise InputError(f"{name} is not a LoRA adapter that names its base model. Merge it with peft first.")
    if not folder.is_dir():
        snapshot_download(name, revision=revision, ignore_patterns=["*/*"])
    _check_local_base(Path(adapter).parent, Path(settings["base_model_name_or_path"]))
    base = find(settings["base_model_name_or_path"], settings.get("revision"), trust_remote_code)
    if base.adapter is not None:
        raise InputError(f"The base of the adapter {name} is itself an adapter. Merge that one with peft first.")
    return ModelLocation(base.base, Path(adapter).parent, base.revision, trust_remote_code)


def _check_access(name: str, error: Exception) -> None:
    if isinstance(error.__cause__, GatedRepoError):
        raise InputError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, and then log in with `hf auth login` "
            "or set HF_TOKEN."
        ) from None


def note_local_base(adapter: Path, base: Path) -> None:
    """A folder can be trained further or replaced, after which an adapter would still load onto it, and be wrong."""
    if base.is_dir():
        (adapter / _BASE_NOTE).write_text(fingerprints.of_model(base), encoding="utf-8")


def _check_local_base(adapter: Path, base: Path) -> None:
    note = adapter / _BASE_NOTE
    if not note.exists():
        return
    noted = note.read_text(encoding="utf-8")
    if not any(noted == of_folder(base) for of_folder in _STORED_FINGERPRINTS):
        raise InputError(
            f"The adapter {adapter} was trained on {base}, which has since moved or changed. Put the original back, "
            "or give its place as base_model_name_or_path in the adapter's adapter_config.json."
        )


def model_class(config: Any) -> Any:
    return transformers.AutoModelForMultimodalLM if families.takes_media(config) else transformers.AutoModelForCausalLM
