"""Where rows come from: files, folders, the Hub, a Dataset in memory, the demos, or templates × class names."""

import glob
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow

from data import demos
from data.errors import InputError, first_line
from data.files import TEXT_FORMATS, format_of, read_text_file
from data.storage import digest, file_digest

log = logging.getLogger("forktune")

_FORMATS = (*TEXT_FORMATS, ".parquet")
_SPLIT_NAMES = ("train", "test", "validation", "valid", "val", "dev", "eval")


class RawRow(NamedTuple):
    place: str
    fields: Any  # a dict in a well-formed row, or a BadRow where the reader could not parse one
    folder: Path  # what its media paths are relative to


@dataclass(frozen=True)
class Source:
    name: str
    digest: str
    read: Callable[[Collection[str]], Iterator[RawRow]]  # takes the column names that mark a CSV header


def open_source(path: str, name: str | None = None, split: str | None = None) -> Source:
    """Open a file, a folder, a Hub data set or `demo:<name>`."""
    local = Path(path).expanduser()
    if path.startswith("demo:"):
        return from_rows(demos.generate(path.removeprefix("demo:")), path)
    if not local.exists():
        return _from_hub(path, name, split)
    if name is not None or (split is not None and local.is_file()):
        raise InputError(f"{path} is local and has no {'subsets' if name else 'splits'}. Give the path alone.")
    if (local / "state.json").exists() or (local / "dataset_dict.json").exists():
        return _from_dataset(_pick_split(datasets.load_from_disk(str(local)), split, path), path, local)
    files = _shards(local, split) if local.is_dir() else [local]
    for file in files:
        if format_of(file) not in _FORMATS:
            raise InputError(f"{file}: this kind of file is not read. Save it as one of {', '.join(_FORMATS)}.")
    content = digest([(str(file), str(file.resolve()), file_digest(file)) for file in files])
    return Source(path, content, lambda known: (row for file in files for row in _file_rows(file, known)))


def from_rows(rows: Any, name: str) -> Source:
    """Open a `datasets.Dataset` or a list of dicts."""
    if isinstance(rows, datasets.Dataset):
        return _from_dataset(rows, name, Path())
    if not isinstance(rows, Sequence) or isinstance(rows, str):
        raise InputError(f"{name} must be a datasets.Dataset or a list of dicts, not a {type(rows).__name__}.")
    content = digest(datasets.fingerprint.Hasher.hash(rows), name, str(Path.cwd()))
    return Source(name, content, lambda _: _numbered(rows, name, Path()))


def from_templates(templates: list[str], classes: list[str] | str) -> Source:
    """Fill each template's {class} with each class. `classes` may be a folder that has one subfolder per class."""
    if isinstance(classes, str):
        classes = list(class_folders(classes))
    rows = [
        {"prompt": template.replace("{class}", name.replace("_", " ")), "class": name}
        for template in templates
        for name in classes
    ]
    return from_rows(rows, "templates")


def class_folders(root: str) -> dict[str, Path]:
    """Return the subfolders of `root` by name. `demo:shapes` stands for a generated folder of pictures."""
    folder = demos.shape_classes() if root == "demo:shapes" else Path(root).expanduser()
    found = {path.name: path for path in sorted(folder.glob("[!.]*")) if path.is_dir()}
    if not found:
        raise InputError(f"{root} has no class folders. Give a folder with one subfolder of pictures per class.")
    return found


def _numbered(rows: Any, name: str, folder: Path) -> Iterator[RawRow]:
    return (RawRow(f"{name}, row {number}", row, folder) for number, row in enumerate(rows, 1))


def _file_rows(file: Path, known_columns: Collection[str]) -> Iterator[RawRow]:
    if format_of(file) != ".parquet":
        return (RawRow(f"{file}, line {n}", row, file.parent) for n, row in read_text_file(file, known_columns))
    try:
        table = datasets.Dataset.from_parquet(glob.escape(str(file.absolute())))
    except (pyarrow.ArrowException, datasets.exceptions.DatasetsError, ValueError) as error:
        raise InputError(f"{file} cannot be read as Parquet ({first_line(error)}). Check that it is whole.") from None
    return _from_dataset(table, str(file), file.parent).read(known_columns)


def _shards(folder: Path, split: str | None) -> list[Path]:
    """Return a folder's data files in name order, refusing to mix splits."""
    visible = [path for path in sorted(folder.rglob("*")) if "/." not in f"/{path.relative_to(folder).as_posix()}"]
    files = [path for path in visible if path.is_file() and format_of(path) in _FORMATS]

    def is_in(name: str, file: Path) -> bool:
        words = file.relative_to(folder).as_posix().lower().translate(str.maketrans("/-.", "___"))
        return f"_{name.lower().replace('-', '_')}_" in f"_{words}"

    if split is not None:
        files = [file for file in files if is_in(split, file)]
    elif len(splits := [name for name in _SPLIT_NAMES if any(is_in(name, file) for file in files)]) > 1:
        raise InputError(f"{folder} holds the splits {', '.join(splits)}. Pick one: {{path: {folder}, split: train}}.")
    if not files:
        which = f" for the split {split}" if split else ""
        raise InputError(f"{folder} has no data file{which}. These endings are read: {', '.join(_FORMATS)}.")
    if len(formats := sorted({format_of(file) for file in files})) > 1:
        raise InputError(f"{folder} mixes {' and '.join(formats)} files. Name one file, or keep the shards apart.")
    log.info(f"{folder}: reading {len(files)} file(s), from {files[0].name} to {files[-1].name}.")
    return files


def _from_hub(path: str, name: str | None, split: str | None) -> Source:
    missing = f"{path} was not found in {Path.cwd()}"
    if format_of(Path(path)) in _FORMATS or path.count("/") > 1 or path.startswith((".", "/", "~")):
        raise InputError(f"{missing}. Paths in a config are relative to the working directory.")
    try:
        loaded = datasets.load_dataset(path, name, split=split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"{missing}, and did not load from the Hub: {first_line(error)}") from None
    return _from_dataset(_pick_split(loaded, None, path), path, Path())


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


def _from_dataset(dataset: Any, name: str, folder: Path) -> Source:
    if dataset.format["type"] == "custom":
        raise InputError(f"{name} has a transform set, which cannot be cached by content. Use Dataset.map instead.")
    dataset = dataset.with_format(None)  # a copy, so the caller's features stay as they are
    _keep_media_encoded(dataset.info.features)
    content = digest(dataset._fingerprint, name, str(folder.resolve()))
    return Source(name, content, lambda _: _numbered(dataset, name, folder))


def _keep_media_encoded(feature: Any) -> None:
    """Have media arrive as paths or bytes: `datasets` would fetch URLs, and needs torchcodec for audio."""
    if isinstance(feature, datasets.Image | datasets.Audio):
        feature.decode = False
    elif isinstance(feature, Mapping):
        for inner in feature.values():
            _keep_media_encoded(inner)
    elif hasattr(feature, "feature"):
        _keep_media_encoded(feature.feature)
