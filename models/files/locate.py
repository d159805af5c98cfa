"""Finding a named model, and what can be had from it without loading weights."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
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
from forktune.models.files import fingerprints
from forktune.models.files.names import REWARD_HEAD_FILE, SNAPSHOTS, is_model

_BASE_NOTE = "base_fingerprint.txt"
_STORED_FINGERPRINTS = (fingerprints.of_model, migrated_fingerprints.of_model)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class ModelLocation:
    base: str  # a hub id or an absolute folder, with full weights
    adapter: Path | None
    revision: str | None  # the commit of a base on the Hub
    trust_remote_code: bool
    # Each name that stood for a branch or tag on the way here, such as "lab/tiny" or "lab/tiny@v2", with its commit.
    commits: dict[str, str] = field(default_factory=dict, compare=False)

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
            at = f" at revision {self.revision}" if self.revision else ""
            raise InputError(f"{self.base} does not load as a model{at}: {first_line(error)}") from None
        return families.text_answering_part(config)

    def generation_config(self) -> Any:
        """Return the one that the loaded model will have."""
        try:
            return transformers.GenerationConfig.from_pretrained(self.base, revision=self.revision)
        except OSError:  # it has no file of its own
            return transformers.GenerationConfig.from_model_config(self.config())

    def without_adapter(self) -> "ModelLocation":
        return dataclasses.replace(self, adapter=None)

    def dependencies(self) -> Dependencies:
        """Return digests of the files that decide what the model computes. Call this once they are downloaded."""
        image_settings = [self._base_file(name) for name in _PROCESSOR_FILES]
        if self.adapter is not None:
            image_settings += [self.adapter / name for name in _PROCESSOR_FILES]
        settings = fingerprints.of_files(path for path in image_settings if path is not None and path.exists())
        return Dependencies({"weights": self.fingerprint(), "processor settings": settings})

    def fingerprint(self, of_folder: Callable[[Path], str] = fingerprints.of_model) -> str:
        """Hash the weights, the config and any code that is loaded with them."""
        return digest(of_folder(self.base_folder()), self.adapter and of_folder(self.adapter))

    def has_fingerprint(self, *stored: str | None) -> bool:
        """Say whether it has any of these."""
        return any(self.fingerprint(of_folder) in stored for of_folder in _STORED_FINGERPRINTS)

    def base_folder(self) -> Path:
        """Return where the base's files are on this machine."""
        config_file = self._base_file("config.json")
        assert config_file is not None
        if self.trust_remote_code:  # a snapshot gets each module when it is first used, and must not change by that
            for module in fingerprints.named_modules(config_file):
                self._base_file(module)
        return config_file.parent

    def download_weights(self) -> None:
        """For a fingerprint that is needed before the model is loaded."""
        first = next(filter(None, map(self._base_file, fingerprints.MODEL_WEIGHTS)), None)
        for shard in fingerprints.weight_files(first.parent, [first.name]) if first else ():
            self._base_file(shard.name)

    def note_base(self, adapter: Path) -> None:
        """A base can be trained further or replaced, after which an adapter would still load onto it, and be wrong."""
        (adapter / _BASE_NOTE).write_text(fingerprints.of_model(self.base_folder()), encoding="utf-8")

    def check_base(self) -> None:
        """Call this once the weights are downloaded. `find` has checked a base that is a folder."""
        if self.adapter and self.revision and not _was_trained_on(self.adapter, self.base_folder()):
            raise InputError(
                f"The adapter {self.adapter} was trained on other weights than those of {self.base} at commit "
                f"{self.revision}. Give the right commit as revision in its adapter_config.json. If this is the right "
                f"one, fetch it again: hf download {self.base} --revision {self.revision} --force-download"
            )

    def _base_file(self, name: str) -> Path | None:
        return optional_file(self.base, name, self.revision)


def find(
    name: str, revision: str | None = None, trust_remote_code: bool = False, commits: Mapping[str, str] | None = None
) -> ModelLocation:
    """Resolve a hub id, a model or adapter folder, or a finished run.

    A branch or tag becomes its commit: the one in `commits`, which is as a location has them, or else its present one.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise InputError(f"{name} is a folder, which has no revisions. Remove model.revision.")
        is_run = (folder / "final").is_dir() and not is_model(folder)
        name = str((folder / "final" if is_run else folder).resolve())
    elif _is_path(name):
        raise InputError(f"The model folder {name} was not found. Paths are relative to {Path.cwd()}.")

    asked_for = name if revision is None else f"{name}@{revision}"
    commit = (commits or {}).get(asked_for, revision)
    adapter = _file(name, "adapter_config.json", commit)
    looked_up = {}
    if not folder.is_dir() and (file := adapter or _file(name, "config.json", commit)):
        commit = file.parent.name  # the Hub's cache has a folder for each commit
        looked_up = {} if commit == revision else {asked_for: commit}
    if adapter is None:
        return ModelLocation(name, None, commit, trust_remote_code, looked_up)

    settings = read_json(adapter)
    if settings.get("peft_type") != "LORA" or not settings.get("base_model_name_or_path"):
        raise InputError(f"{name} is not a LoRA adapter that names its base model. Merge it with peft first.")
    if not folder.is_dir():
        snapshot_download(name, revision=commit, ignore_patterns=["*/*"])
    base_name = _unchanged_base(adapter.parent, settings["base_model_name_or_path"])
    base = find(base_name, settings.get("revision"), trust_remote_code, commits)
    if base.adapter is not None:
        raise InputError(f"The base of the adapter {name} is itself an adapter. Merge that one with peft first.")
    return ModelLocation(base.base, adapter.parent, base.revision, trust_remote_code, looked_up | base.commits)


def _is_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).is_dir()


def _file(name: str, file: str, revision: str | None) -> Path | None:
    try:
        found = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        _check_access(name, error)
        raise InputError(f"{name} is not a folder here, and was not found on the Hub: {first_line(error)}") from None
    return Path(found) if found else None


def _check_access(name: str, error: Exception) -> None:
    if isinstance(error.__cause__, GatedRepoError):
        raise InputError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, and then log in with `hf auth login` "
            "or set HF_TOKEN."
        ) from None


def _unchanged_base(adapter: Path, name: str) -> str:
    """Return where a local base is now. A run that was extended has moved its earlier final/ to its snapshots."""
    if not _is_path(name):
        return name
    base = Path(name).expanduser()
    if _was_trained_on(adapter, base):
        return name
    for folder in sorted((base.parent / SNAPSHOTS).glob("step-*")) if base.name == "final" else ():
        if _was_trained_on(adapter, folder):
            return str(folder)
    raise InputError(
        f"The adapter {adapter} was trained on {base}, which has since moved or changed. Put the original back, "
        "or give its place as base_model_name_or_path in the adapter's adapter_config.json."
    )


def _was_trained_on(adapter: Path, base: Path) -> bool:
    """An adapter that was made elsewhere does not say, and is taken at its word."""
    note = adapter / _BASE_NOTE
    return not note.exists() or any(note.read_text(encoding="utf-8") == of(base) for of in _STORED_FINGERPRINTS)


def optional_file(source: str | Path, name: str, revision: str | None) -> Path | None:
    """Return a file of a folder or of a Hub model, or None if it has none or it cannot be fetched."""
    leniently = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    found = cached_file(source, name, revision=revision, **leniently)
    return found and Path(found)


def model_class(config: Any) -> Any:
    if families.transcribes(config):
        return transformers.AutoModelForSpeechSeq2Seq
    return transformers.AutoModelForMultimodalLM if families.takes_media(config) else transformers.AutoModelForCausalLM
