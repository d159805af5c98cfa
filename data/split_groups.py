"""Which rows belong together, so that held-out rows share no prompt, image, clip or video with training rows.

Each row has a few keys, which are hashes of its text and media and so are the same for every model and method. Rows
that share a key are one group, and a group is held out or trained on as a whole.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from forktune.data.example import Message, text_of
from forktune.data.storage import digest

_HASH_BITS = 60


class Kind(enum.IntEnum):
    """What a key is a hash of. The first kind that a group has names it."""

    COLUMN = 0  # the value of `data.group_by`
    MEDIA = 1
    DOCUMENT = 2  # all of a document's text, which each of its windows has
    QUESTION = 3  # the columns that `data.prompt` reads, so that stages with other instructions agree
    OPENING = 4  # the first user turn, since one stage may learn a whole chat and the next a part of it
    CHAT = 5  # all that the model is shown
    CUT = 6  # how a document was cut into windows


Key = tuple[Kind, int]


class Keys(NamedTuple):
    """The keys of several rows. Each array is [keys]."""

    rows: np.ndarray
    kinds: np.ndarray
    hashes: np.ndarray

    def where(self, is_kept: np.ndarray) -> "Keys":
        return Keys(*(array[is_kept] for array in self))

    def rows_with(self, hashes: np.ndarray) -> np.ndarray:
        """If a document was split the same way, only its equal windows match. Otherwise any may overlap, so all do."""
        found = self.where(np.isin(self.hashes, hashes))
        is_cut_alike = np.isin(found.rows, found.rows[found.kinds == Kind.CUT])
        return np.unique(found.rows[~(is_cut_alike & np.isin(found.kinds, (Kind.DOCUMENT, Kind.CUT)))])


def keys_of(chat: list[Message], media_digests: Sequence[str], question: str | None, group: Any) -> list[Key]:
    """`question` is the text that `data.prompt` took from the row, and `group` the row's value of `data.group_by`."""
    shown = [(message["role"], text_of(message).strip()) for message in chat if message["role"] != "assistant"]
    keys = [_key(Kind.CHAT, [shown, media_digests])]
    keys += [_key(Kind.MEDIA, [one]) for one in dict.fromkeys(media_digests)]
    if group is not None:
        keys.append(_group_key(group))
    elif not media_digests:
        keys.append(_key(Kind.OPENING, next((text for role, text in shown if role == "user"), "")))
        if question:
            keys.append(_key(Kind.QUESTION, question.strip()))
    return keys


def document_keys(text: str, group: Any) -> list[Key]:
    return [_key(Kind.DOCUMENT, [text.strip()]), *([] if group is None else [_group_key(group)])]


def window_keys(digests: Sequence[str]) -> list[list[Key]]:
    """Return the further keys of each of a document's windows."""
    cut = _key(Kind.CUT, digests)
    return [[_key(Kind.CHAT, one), cut] for one in digests] if len(digests) > 1 else [[]]


def _group_key(group: Any) -> Key:
    return _key(Kind.COLUMN, {"group": str(group).strip()})


def mirror_key(sides: Sequence[Sequence[str]]) -> Key:
    """Links a pair that differs in its media to the pair that has the same two the other way round.

    To link it to every row that shows its rejected media would make one group of a whole data set.
    """
    return _key(Kind.MEDIA, sorted(sides))


def _key(kind: Kind, value: Any) -> Key:
    return kind, int(digest(value)[: _HASH_BITS // 4], 16)


def distinctive(keys: Keys, row_count: int) -> Keys:
    """Leave out what a source's rows have in common as an instruction: a first turn, or an image to compare with."""
    _, key_number, counts = np.unique(keys.hashes, return_inverse=True, return_counts=True)
    rows_with_key = counts[key_number]
    is_instruction = np.isin(keys.kinds, (Kind.QUESTION, Kind.OPENING)) & (rows_with_key > max(2, row_count / 2))

    is_shared_media = (keys.kinds == Kind.MEDIA) & (rows_with_key == row_count)
    told_apart = np.unique(keys.rows[(keys.kinds <= Kind.MEDIA) & ~is_shared_media])
    if len(told_apart) == row_count:
        is_instruction |= is_shared_media
    return keys.where(~is_instruction)


def linking(keys: Keys, sources: np.ndarray) -> Keys:
    """Leave out a document that is most of its source, as a single book is, so that its windows may be parted.

    `sources` has each row's.
    """
    _, key_number, counts = np.unique(keys.hashes, return_inverse=True, return_counts=True)
    is_most = counts[key_number] > np.maximum(2, np.bincount(sources)[sources[keys.rows]] / 2)
    is_windowed = np.isin(keys.rows, keys.rows[keys.kinds == Kind.CUT])
    return keys.where((keys.kinds != Kind.CUT) & ~((keys.kinds == Kind.DOCUMENT) & is_most & is_windowed))


def groups_of(keys: Keys, row_count: int) -> np.ndarray:
    """Return each row's group, [rows], as the smallest key that any of its rows has."""
    order = np.argsort(keys.hashes, kind="stable")
    rows, hashes = keys.rows[order], keys.hashes[order]
    is_link = hashes[1:] == hashes[:-1]

    # Union-find, over only the rows that share a key.
    parents: dict[int, int] = {}

    def root(row: int) -> int:
        while (parent := parents.get(row, row)) != row:
            grandparent = parents.get(parent, parent)
            parents[row] = grandparent
            row = grandparent
        return row

    for one, other in zip(rows[:-1][is_link].tolist(), rows[1:][is_link].tolist(), strict=True):
        parents[root(other)] = root(one)
    roots = np.arange(row_count)
    for row in list(parents):
        roots[row] = root(row)

    smallest = np.full(row_count, np.iinfo(np.int64).max)
    np.minimum.at(smallest, roots[keys.rows], keys.kinds << _HASH_BITS | keys.hashes)
    return smallest[roots] & (2**_HASH_BITS - 1)


def draws(groups: np.ndarray, seed: int) -> np.ndarray:
    """Return a number in [0, 1) for each group, which depends on nothing else than it and the seed."""
    # SplitMix64's mixing function. The products overflow on purpose.
    mixed = groups.astype(np.uint64) ^ np.uint64(int(digest(seed)[:16], 16))
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (mixed ^ mixed >> np.uint64(31)) / 2.0**64
