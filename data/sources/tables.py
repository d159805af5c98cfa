"""What is read through `datasets`: the Hub, Parquet, saved folders, and a Dataset in memory."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import pandas
import pyarrow
import pyarrow.parquet

from forktune.data import progress
from forktune.data.cache import file_digest
from forktune.data.errors import InputError, first_line
from forktune.data.sources.folders import HELD_OUT_SPLITS, Use
from forktune.data.storage import bytes_digest, digest

_ROWS_A_BATCH = 256


def from_hub(path: str, name: str | None, split: str | None, use: Use | None) -> Any:
    try:
        loaded = datasets.load_dataset(path, name, split=split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        missing = f"{path} was not found in {Path.cwd()}"
        raise InputError(f"{missing}, and did not load from the Hub: {first_line(error)}") from None
    return _pick_split(loaded, None, path, use)


def from_disk(folder: Path, split: str | None, use: Use | None) -> Any:
    return _pick_split(datasets.load_from_disk(str(folder)), split, str(folder), use)


def parquet_rows(file: Path) -> Iterator[dict[str, Any]]:
    """Stream the file. `Dataset.from_parquet` would keep a copy, and trust it while the file's date stays."""
    with _open_parquet(file) as parquet:
        for batch in parquet.iter_batches(_ROWS_A_BATCH, use_threads=False):
            table = pyarrow.Table.from_batches([batch], parquet.schema_arrow)  # the schema's metadata has the features
            try:
                dataset = datasets.Dataset(table, fingerprint="unused")
            except ValueError as error:
                raise InputError(
                    f"{file} has a column of a type that is not read ({first_line(error)}). Drop or convert it."
                ) from None
            yield from undecoded(dataset, str(file))


def parquet_row_count(file: Path) -> int:
    with _open_parquet(file) as parquet:
        return parquet.metadata.num_rows


@contextlib.contextmanager
def _open_parquet(file: Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    try:
        with file.open("rb") as stream:
            yield pyarrow.parquet.ParquetFile(stream)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{file} cannot be read as Parquet ({first_line(error)}). Check that it is whole.") from None


def table_digest(dataset: Any, name: str, is_unchanged: bool) -> str:
    """Hash the rows. A Dataset's own fingerprint names how it was made, and misses what a `map` read from elsewhere."""
    if is_unchanged and dataset.cache_files:
        return digest([(part, file_digest(Path(part["filename"]))) for part in dataset.cache_files], str(dataset.split))
    batch_digests = []
    with progress.task(f"Hashing {name}", len(dataset)) as task:
        for table in dataset.with_format("arrow").iter(_ROWS_A_BATCH):
            batch_digests += [bytes_digest(memoryview(batch.serialize())) for batch in table.to_batches()]
            task.done += len(table)
    return digest(dataset.features.to_dict(), batch_digests)


def content_hash(rows: Any) -> str:
    return datasets.fingerprint.Hasher.hash(rows)


def _pick_split(loaded: Any, split: str | None, path: str, use: Use | None) -> Any:
    if not isinstance(loaded, Mapping):
        if split is not None:
            raise InputError(f"{path} has no splits. Give the path alone.")
        return loaded
    if split is None and len(loaded) == 1:
        return next(iter(loaded.values()))
    choices = (split,) if split else HELD_OUT_SPLITS if use == "eval" else ("train",)
    found = next((name for name in choices if name in loaded), None)
    if found is None:
        raise InputError(f"{path} has the splits {', '.join(loaded)}. Pick one with {{path: {path}, split: NAME}}.")
    return loaded[found]


def as_dataset(rows: Any, name: str) -> Any:
    if isinstance(rows, pandas.DataFrame):
        try:
            return datasets.Dataset.from_pandas(rows, preserve_index=False)
        except (pyarrow.ArrowException, ValueError) as error:
            raise InputError(
                f"{name} has a column that is not of one type ({first_line(error):.200}). "
                'Give its rows as frame.to_dict("records") instead.'
            ) from None
    if not isinstance(rows, datasets.Dataset):
        kinds = "a datasets.Dataset, a pandas frame or a list of dicts"
        raise InputError(f"{name} must be {kinds}, not a {type(rows).__name__}.")
    return rows


def undecoded(dataset: Any, name: str) -> Any:
    if dataset.format["type"] == "custom":
        raise InputError(f"{name} has a transform set, which cannot be cached by content. Use Dataset.map instead.")
    dataset = dataset.with_format(None)  # a copy, so the caller's features stay as they are
    _keep_media_encoded(dataset.info.features)
    return dataset


def _keep_media_encoded(feature: Any) -> None:
    """Have media arrive as paths or bytes: `datasets` would fetch URLs, and needs torchcodec for audio."""
    if isinstance(feature, datasets.Image | datasets.Audio | datasets.Video):
        feature.decode = False
    elif isinstance(feature, Mapping):
        for inner in feature.values():
            _keep_media_encoded(inner)
    elif hasattr(feature, "feature"):
        _keep_media_encoded(feature.feature)
