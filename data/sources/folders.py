"""Which files of a folder, or of a glob, are the data. A file that might be data and is not read is named."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.data.media.modalities import MODALITIES
from forktune.data.sources.files import DOCUMENT_FORMATS, FORMATS, WORKBOOK_FORMATS, format_of

Use = Literal["train", "eval"]

HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")  # in the order in which `data.eval` takes them
_NAMED_AS_HELD_OUT = re.compile(rf"_({'|'.join(HELD_OUT_SPLITS)}|evaluation|h[eo]ld_?out)(set|data)?\d*_")
_MEDIA_ENDINGS = [ending for one in MODALITIES.values() for ending in one.endings]
_NEVER_DATA = ("", ".md", ".py", ".yaml", *_MEDIA_ENDINGS)
_SHOWN_FILES = 5


def matching(pattern: str) -> list[Path]:
    paths = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (a Path cannot take an absolute one)
    files = [path for path in paths if not path.is_dir()]
    if not files:
        raise InputError(f"No file matches {pattern} in {Path.cwd()}. Paths in a config are relative to that folder.")
    _refuse_dangling_links(files)
    texts = [path for path in files if format_of(path) in DOCUMENT_FORMATS]
    if 0 < len(texts) < len(files):
        raise InputError(f"{pattern} matches {texts[0]} among files of other kinds. Give it an ending, as in *.jsonl.")
    return files


def shards(folder: Path, split: str | None, use: Use | None) -> list[Path]:
    """Return a folder's data files in name order, refusing to mix splits."""
    visible = sorted(_visible_files(folder))
    files = [path for path in visible if format_of(path) in FORMATS and path != folder / "state.json"]  # a tool's own
    # A text file or a workbook beside other shards is more likely notes on them.
    files = [path for path in files if format_of(path) not in DOCUMENT_FORMATS] or _documents(files, visible, folder)
    files = [path for path in files if format_of(path) not in WORKBOOK_FORMATS] or files
    _refuse_dangling_links([path for path in visible if path.suffix.lower() not in _NEVER_DATA[1:]])
    unread = [path for path in sorted(set(visible) - set(files)) if path.suffix.lower() not in _NEVER_DATA]
    if unread:
        log.warning(f"These files in {folder} are not read as data: {_listing(unread, folder)}.")

    splits = [name for name in ("train", *HELD_OUT_SPLITS) if _of_split(files, folder, name)]
    splits = splits if _may_name_splits(files, folder) else []
    if split is None and use == "eval":
        split = next((name for name in splits if name != "train"), None)
    if split is not None:
        files = _of_split(files, folder, split)
    elif len(splits) > 1:
        raise InputError(f"{folder} holds the splits {', '.join(splits)}. Pick one: {{path: {folder}, split: train}}.")
    if not files:
        which = f" for the split {split}" if split else ""
        raise InputError(f"{folder} has no data file{which}. These endings are read: {', '.join(FORMATS)}.")
    formats = sorted({format_of(file) for file in files})
    if len(formats) > 1 and not set(formats) <= set(DOCUMENT_FORMATS):
        raise InputError(f"{folder} mixes {' and '.join(formats)} files. Name one file, or keep the shards apart.")
    return files


def _documents(texts: list[Path], visible: list[Path], folder: Path) -> list[Path]:
    """A folder's own README is no data, and a caption or a transcript is no document."""
    media = {path.with_suffix("") for path in visible if path.suffix.lower() in _MEDIA_ENDINGS}
    for path in texts:
        if path.suffix == ".txt" and path.with_suffix("") in media:
            raise InputError(
                f"{path} seems to describe the file of its name. List such pairs in a .jsonl file, as in "
                '{"image": "a.png", "prompt": "?", "completion": "A cat."}. To read the texts alone, name *.txt.'
            )
    return [path for path in texts if path.parent != folder or path.stem.lower() not in ("readme", "license")]


def _visible_files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        if Path(error.filename).name != "lost+found":
            raise InputError(f"{error.filename} cannot be listed: {error.strerror}. Move it out of the data's folder.")

    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        is_run = "run.json" in names and "config.yaml" in names  # an output_dir may lie inside
        if is_run or Path(parent).resolve() in visited:  # a link may lead back
            subfolders.clear()
            continue
        visited.add(Path(parent).resolve())
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (
            Path(parent, name) for name in names if not name.startswith((".", "~$"))
        )  # the second is Excel's lock


def _refuse_dangling_links(files: list[Path]) -> None:
    for path in files:
        if not path.exists():
            raise InputError(
                f"{path} is a link to {path.readlink()}, which is not there. Restore that, or remove the link."
            )


def refuse_held_out_files(files: list[Path]) -> None:
    """Stop at a test file among the training shards. A user who names only such files means to train on them."""
    root = Path(os.path.commonpath([file.parent for file in files]))
    held_out = [file for file in files if _NAMED_AS_HELD_OUT.search(_words_of(file, root))]
    if 0 < len(held_out) < len(files) and _may_name_splits(files, root):
        others = [file for file in files if file not in held_out]
        raise InputError(
            f"{_listing(held_out, root)} is named like held-out data, but would be trained on together with "
            f"{_listing(others, root)}. List the files to train on, as in data.train=[{others[0]}], or use a glob "
            "that matches only them."
        )


def _may_name_splits(files: list[Path], root: Path) -> bool:
    """Among documents, test.md and dev-setup.md are only titles, unless another is named for training."""
    return any(format_of(file) not in DOCUMENT_FORMATS for file in files) or bool(_of_split(files, root, "train"))


def _of_split(files: list[Path], root: Path, split: str) -> list[Path]:
    """Return those in whose path the split's name is a whole word, as in train/0.jsonl or data-train.csv."""
    word = f"_{split.lower().replace('-', '_')}_"
    return [file for file in files if word in _words_of(file, root)]


def _words_of(file: Path, root: Path) -> str:
    """From data/Test-1.jsonl to _data_test_1_jsonl."""
    return "_" + re.sub(r"[/. -]", "_", file.relative_to(root).as_posix().lower())


def _listing(files: list[Path], root: Path) -> str:
    more = f" and {len(files) - _SHOWN_FILES} more" if len(files) > _SHOWN_FILES else ""
    return ", ".join(str(file.relative_to(root)) for file in files[:_SHOWN_FILES]) + more
