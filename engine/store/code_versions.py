"""Whether the user's rewards and loss are still those that a run's figures come from."""

from forktune.data.cache import file_digest
from forktune.engine.config import Config
from forktune.engine.config.rules import plugin_files
from forktune.engine.store.folder import RunFolder


def digests(config: Config) -> dict[str, str]:
    """Return the "code" of run.json: a digest of each Python file that the config names."""
    return {str(path): file_digest(path) for path in plugin_files(config).values()}


def changed_files(folder: RunFolder, config: Config) -> list[str]:
    """A `data.map` does not count, since the rows that it gives are compared."""
    stored = folder.record.code
    files = {str(path): file_digest(path) for key, path in plugin_files(config).items() if not key.startswith("data.")}
    return [file for file, now in files.items() if stored.get(file, now) != now]
