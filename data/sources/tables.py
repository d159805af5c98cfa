"""What is read through `datasets`: the Hub, Parquet, saved folders, and a Dataset in memory."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow

from forktune.data.errors import InputError, first_line


def from_hub(path: str, name: str | None, split: str | None) -> Any:
    try:
        loaded = datasets.load_dataset(path, name, split=split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        missing = f"{path} was not found in {Path.cwd()}"
        raise InputError(f"{missing}, and did not load from the Hub: {first_line(error)}") from None
    return _pick_split(loaded, None, path)


def from_disk(folder: Path, split: str | None) -> Any:
    return _pick_split(datasets.load_from_disk(str(folder)), split, str(folder))


def from_parquet(file: Path) -> Any:
    try:
        return datasets.Dataset.from_parquet(glob.escape(str(file.absolute())))
    except (pyarrow.ArrowException, datasets.exceptions.DatasetsError, ValueError) as error:
        raise InputError(f"{file} cannot be read as Parquet ({first_line(error)}). Check that it is whole.") from None


def content_hash(rows: Any) -> str:
    return datasets.fingerprint.Hasher.hash(rows)


def _pick_split(loaded: Any, split: str | None, path: str) -> Any:
    if not isinstance(loaded, Mapping):
        if split is not None:
            raise InputError(f"{path} has no splits. Give the path alone.")
        return loaded
    if split is None and len(loaded) == 1:
        return next(iter(loaded.values()))
    if (split or "train") not in loaded:
        raise InputError(f"{path} has the splits {', '.join(loaded)}. Pick one with {{path: {path}, split: NAME}}.")
    return loaded[split or "train"]


def undecoded(dataset: Any, name: str) -> Any:
    if not isinstance(dataset, datasets.Dataset):
        raise InputError(f"{name} must be a datasets.Dataset or a list of dicts, not a {type(dataset).__name__}.")
    if dataset.format["type"] == "custom":
        raise InputError(f"{name} has a transform set, which cannot be cached by content. Use Dataset.map instead.")
    dataset = dataset.with_format(None)  # a copy, so the caller's features stay as they are
    _keep_media_encoded(dataset.info.features)
    return dataset


def _keep_media_encoded(feature: Any) -> None:
    """Have media arrive as paths or bytes: `datasets` would fetch URLs, and needs torchcodec for audio."""
    if isinstance(feature, datasets.Image | datasets.Audio):
        feature.decode = False
    elif isinstance(feature, Mapping):
        for inner in feature.values():
            _keep_media_encoded(inner)
    elif hasattr(feature, "feature"):
        _keep_media_encoded(feature.feature)
