"""Tokenising. A chat's control tokens in a user's text are encoded as text. Other special tokens keep their ids."""

import contextlib
import re
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from forktune.data.rendering.backend import Encoder

# Inline reasoning stands between these. In an assistant's text they are markup, even where they are special tokens.
OPEN_REASONING = "<think>"
CLOSE_REASONING = "</think>"

_ANCHOR = "\0"  # a character that merges with nothing
# Stands for a structural token that the user wrote. It is letters and digits, so no template escapes or splits it.
_LITERAL = re.compile(r"FORKTUNELITERAL(\d+)X")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern, with one group, that matches any of the texts. The longest one wins."""
    alternatives = "|".join(re.escape(text) for text in sorted(texts, key=len, reverse=True))
    return re.compile(f"({alternatives or '(?!)'})")


def all_text(value: Any) -> str:
    """Return every string in a JSON-like value, keys included, so joined that no token spans two."""
    texts = []
    pending = [value]
    for item in pending:  # which grows meanwhile
        if isinstance(item, str):
            texts.append(item)
        elif isinstance(item, dict):
            pending += item
            pending += item.values()
        elif isinstance(item, (list, tuple)):
            pending += item
    return "\0".join(texts)


class Tokens:
    # A tokenizer's options are state that it sets on each call, and media are loaded on another thread. The lock is
    # the class's, since a reward's renderer may have the policy's tokenizer.
    lock = threading.RLock()

    def __init__(self, tokenizer: Any, structural: Collection[str]) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.added = {token.content: token_id for token_id, token in added.items() if token.content.strip()}
        self.special = {token.content: token_id for token_id, token in added.items() if token.special}
        self._special_pattern = any_of(self.special)
        self.set_structural(structural)
        self._special_by_id = {token_id: text for text, token_id in self.special.items()}
        self._encoder = Encoder(tokenizer, set(structural))
        self.boundary = self._encoder.boundary
        self._anchor_ids = self._encode(_ANCHOR)
        self._adds_space = self._encode(_ANCHOR + "a") != self._anchor_ids + self._encode("a")

    def set_structural(self, structural: Collection[str]) -> None:
        """Name the special tokens that stay text where a user wrote them."""
        self.structural = tuple(structural)
        self._live = self.special.keys() - structural
        self._live_pattern = any_of(self._live)
        self._structural_pattern = any_of(structural)
        self._escaped_pattern = any_of(set(structural) - {OPEN_REASONING, CLOSE_REASONING})

    def decode(self, ids: list[int], special: bool = False) -> str:
        with self.lock:
            return self.tokenizer.decode(ids, skip_special_tokens=not special)

    def has_structural(self, text: str, is_assistant: bool = False) -> bool:
        return bool((self._escaped_pattern if is_assistant else self._structural_pattern).search(text))

    @contextlib.contextmanager
    def sparing_live_tokens(self) -> Iterator[None]:
        """Within this, transformers' `sanitize_control_tokens` leaves the live tokens alone. It has no such setting."""
        with self.lock:
            control_tokens = self.tokenizer._get_control_tokens
            self.tokenizer._get_control_tokens = lambda template: tuple(
                token for token in control_tokens(template) if token not in self._live
            )
            try:
                yield
            finally:
                del self.tokenizer._get_control_tokens

    def escape(self, value: Any) -> Any:
        """Replace the structural tokens throughout an assistant's message, so that `encode_after` keeps them text."""
        if isinstance(value, str):
            return self._escaped_pattern.sub(lambda match: f"FORKTUNELITERAL{self.special[match[0]]}X", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def encode_plain(self, text: str) -> list[int]:
        """Tokenise a user's text that follows other text."""
        if not self.has_structural(text):
            return self._encode_anchored(text, as_plain_text=not self._live_pattern.search(text))
        ids: list[int] = []
        for piece in self._live_pattern.split(text):
            ids += [self.special[piece]] if piece in self._live else self._encode_anchored(piece, as_plain_text=True)
        return ids

    def encode_raw_prompt(self, text: str) -> list[int]:
        """Tokenise a user's text as a whole prompt, with the tokens that the tokenizer puts around one."""
        live = self._live_pattern.search(text)
        as_plain_text = self.has_structural(text)
        start = text[: live.start()] if live and as_plain_text else text
        with self.lock:
            if start == text:
                return self.tokenizer.encode(text, split_special_tokens=as_plain_text, verbose=False)
        # The tokenizer can only split all its special tokens, or none.
        before, after = self._around_a_text()
        return before + self._encode(start, as_plain_text=True) + self.encode_plain(text[len(start) :]) + after

    def encode_document(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids that the tokenizer begins a text with, and the text's own. It has no special tokens."""
        return self._around_a_text()[0], self._encode(text, as_plain_text=True)

    def _around_a_text(self) -> tuple[list[int], list[int]]:
        with self.lock:
            wrapped = self.tokenizer("a", return_special_tokens_mask=True)
        is_added = wrapped["special_tokens_mask"]
        before = wrapped["input_ids"][: is_added.index(0)]
        return before, wrapped["input_ids"][len(before) + is_added.count(0) :]

    def encode_after(self, prompt: str, text: str) -> list[int]:
        """Tokenise what a template wrote after `prompt`. No token spans the two, as none can at inference."""
        if _LITERAL.search(text):
            return self._encode_with_literals(text)
        ids = self.encode_appended(prompt, text)
        return self._encode_anchored(text, as_plain_text=False) if ids is None else ids

    def encode_appended(self, prompt: str, text: str) -> list[int] | None:
        """Return the ids that `text` adds to those of `prompt`, or None if it changes them."""
        boundary = self.boundary(prompt)
        with self.lock:
            before = self._encoder.encode_in_pieces(boundary)
            together = self._encoder.encode(boundary + text)
        return together[len(before) :] if together[: len(before)] == before else None

    def encode_rendered(self, prompt: str) -> list[int]:
        """Tokenise a template's output, in which every special token is live."""
        with self.lock:
            return self._encoder.encode_in_pieces(prompt)

    def _encode_with_literals(self, text: str) -> list[int]:
        ids = []
        for piece in self._special_pattern.split(text):
            if piece in self.special:
                ids.append(self.special[piece])
            else:
                as_written = _LITERAL.sub(lambda match: self._special_by_id.get(int(match[1]), match[0]), piece)
                ids += self.encode_plain(as_written)
        return ids

    def _encode_anchored(self, text: str, as_plain_text: bool) -> list[int]:
        if not self._adds_space:
            return self._encode(text, as_plain_text)
        # SentencePiece would start the text with a space that it does not have.
        return self._encode(_ANCHOR + text, as_plain_text)[len(self._anchor_ids) :]

    def _encode(self, text: str, as_plain_text: bool = False) -> list[int]:
        with self.lock:
            return self._encoder.encode(text, as_plain_text)
