"""Where rows come from: files, folders, the Hub, a Dataset in memory, the demos, or templates × class names."""

import dataclasses
import glob
import importlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from forktune.data import limits
from forktune.data.cache import file_digest
from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.data.sources import demos, folders
from forktune.data.sources.files import DOCUMENT_FORMATS, FORMATS, WORKBOOK_FORMATS, format_of, read_text_file
from forktune.data.sources.folders import Use
from forktune.data.sources.spreadsheets import read_workbook
from forktune.data.storage import digest, file_stamp


class RawRow(NamedTuple):
    place: str
    fields: Any  # a dict in a well-formed row, or the BadRow or SkipRow that stands in its place
    folder: Path  # what its media paths are relative to
    from_table: bool = False  # Arrow held it
    in_cells: bool = False  # of a CSV file or a workbook, which hold a list or an object as JSON text
    is_text_file: bool = False


@dataclass(frozen=True)
class Source:
    name: str
    digest: str
    read: Callable[[Collection[str]], Iterator[RawRow]]  # takes the column names that mark a CSV header
    count: Callable[[Collection[str]], int]  # how many rows `read` gives
    check_unchanged: Callable[[], None] = lambda: None  # raises if `digest` is out of date
    is_text: bool = False  # it is made of text files

    def first(self, limit: int) -> "Source":
        """Return the source's first rows. The others are not even read."""

        def read(known_columns: Collection[str]) -> Iterator[RawRow]:
            return itertools.islice(self.read(known_columns), limit)

        def count(known_columns: Collection[str]) -> int:
            return sum(1 for _ in read(known_columns))

        return dataclasses.replace(self, digest=digest(self.digest, limit), read=read, count=count)


def open_source(path: str, name: str | None = None, split: str | None = None, use: Use | None = None) -> Source:
    """Open a file, a folder, a glob, a Hub data set or `demo:<name>`. Its `use` chooses among its splits."""
    local = Path(path).expanduser()
    if path.startswith("demo:"):
        return from_rows(demos.generate(path.removeprefix("demo:")), path)
    is_glob = not local.exists() and glob.has_magic(path)
    if not local.exists() and not is_glob:
        cannot_be_hub_id = format_of(local) in FORMATS or path.count("/") > 1 or path.startswith((".", "/", "~"))
        if cannot_be_hub_id:
            raise InputError(f"{path} was not found in {Path.cwd()}. Paths in a config are relative to that folder.")
        dataset = _tables().from_hub(path, name, split, use)
        return _from_dataset(dataset, " ".join(filter(None, (path, name, split))), Path(), is_unchanged=True)
    if split is not None and not local.is_dir():
        raise InputError(f"{path} is local and has no splits. Give the path alone.")
    if name is not None and format_of(local) not in WORKBOOK_FORMATS:
        raise InputError(f"{path} is local and has no subsets. Give the path alone.")
    if _is_saved_dataset(local):
        return _from_dataset(_tables().from_disk(local, split, use), path, local, is_unchanged=True)
    files = [local]
    if is_glob or local.is_dir():
        files = folders.matching(str(local)) if is_glob else folders.shards(local, split, use)
        is_splits_folder = all(split in file.parent.parts for file in files)  # train/web_dev.jsonl is for training
        if use == "train" and not is_splits_folder:
            folders.refuse_held_out_files(files)
        log.info(f"{path}: reading {len(files)} file(s), from {files[0].name} to {files[-1].name}.")
    for file in files:
        if format_of(file) not in FORMATS:
            raise InputError(f"{file}: this kind of file is not read. Save it as one of {', '.join(FORMATS)}.")
    return _from_files(files, path, sheet=name)


def from_rows(rows: Any, name: str) -> Source:
    """Open a `datasets.Dataset`, a pandas frame or a list of dicts."""
    if not isinstance(rows, Sequence) or isinstance(rows, str):
        return _from_dataset(_tables().as_dataset(rows, name), name, Path())
    content = digest(_tables().content_hash(rows), name, str(Path.cwd()))
    return Source(name, content, lambda _: _numbered(rows, name, Path()), lambda _: len(rows))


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
    """Return the subfolders of `root` by name. `demo:shapes` stands for a generated folder of images."""
    folder = demos.shape_classes() if root == "demo:shapes" else Path(root).expanduser()
    found = {path.name: path for path in sorted(folder.glob("[!.]*")) if path.is_dir()}
    if not found:
        raise InputError(f"{root} has no class folders. Give a folder with one subfolder of images per class.")
    return found


def _numbered(rows: Any, name: str, folder: Path, from_table: bool = False) -> Iterator[RawRow]:
    return (RawRow(f"{name}, row {number}", row, folder, from_table) for number, row in enumerate(rows, 1))


def _from_files(files: list[Path], name: str, sheet: str | None) -> Source:
    stamps = {file: file_stamp(file) for file in files}
    # With each file's own folder, and not that of a link's target, since its media paths are relative to that.
    content = digest([(str(file), str(file.parent.resolve()), file_digest(file)) for file in files], sheet, name)

    def read(known_columns: Collection[str]) -> Iterator[RawRow]:
        return (row for file in files for row in _file_rows(file, known_columns, sheet))

    def count(known_columns: Collection[str]) -> int:
        return sum(_row_count(file, known_columns, sheet) for file in files)

    def check_unchanged() -> None:
        for file, stamp in stamps.items():
            if not file.exists() or file_stamp(file) != stamp:
                raise InputError(f"{file} changed while it was in use. Run the command again.")

    is_text = format_of(files[0]) in DOCUMENT_FORMATS
    return Source(name if sheet is None else f"{name} {sheet}", content, read, count, check_unchanged, is_text)


def _file_rows(file: Path, known_columns: Collection[str], sheet: str | None) -> Iterator[RawRow]:
    if format_of(file) == ".parquet":
        return _numbered(_tables().parquet_rows(file), str(file), file.parent, from_table=True)
    if format_of(file) in WORKBOOK_FORMATS:
        rows = read_workbook(file, known_columns, sheet)
        return (RawRow(f"{file}, row {n}", row, file.parent, in_cells=True) for n, row in rows)
    in_cells = format_of(file) in (".csv", ".tsv")
    rows = read_text_file(file, known_columns)
    is_text = format_of(file) in DOCUMENT_FORMATS
    return (RawRow(f"{file}, line {n}", row, file.parent, in_cells=in_cells, is_text_file=is_text) for n, row in rows)


def _row_count(file: Path, known_columns: Collection[str], sheet: str | None) -> int:
    if format_of(file) == ".parquet":
        return _tables().parquet_row_count(file)
    if file.suffix == ".jsonl":  # without parsing it
        with file.open("rb") as lines:
            return sum(1 for line in iter(lambda: lines.readline(limits.LINE_CHARACTERS), b"") if not line.isspace())
    return sum(1 for _ in _file_rows(file, known_columns, sheet))


def _from_dataset(dataset: Any, name: str, folder: Path, is_unchanged: bool = False) -> Source:
    """`is_unchanged` says that it was loaded just now, so that it is what its files hold."""
    dataset = _tables().undecoded(dataset, name)
    content = digest(_tables().table_digest(dataset, name, is_unchanged), name, str(folder.resolve()))
    return Source(name, content, lambda _: _numbered(dataset, name, folder, from_table=True), lambda _: len(dataset))


def _is_saved_dataset(folder: Path) -> bool:
    """Say whether `save_to_disk` wrote this folder. Other tools write a state.json too."""
    has_table = (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
    return has_table or (folder / "dataset_dict.json").exists()


def _tables() -> Any:
    """`datasets` takes a second and 100 MB to import, which a text file can do without."""
    return importlib.import_module("forktune.data.sources.tables")
