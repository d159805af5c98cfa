"""The cache on disk: what a result depends on, how it is stored, and how much may be."""

from forktune.data.cache.dependencies import Dependencies
from forktune.data.cache.store import Cache, file_digest
from forktune.data.cache.table import Table

__all__ = ["Cache", "Dependencies", "Table", "file_digest"]
