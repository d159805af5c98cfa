"""Which of a row's columns plays which role."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from forktune.data.column_names import ROLES, TRANSCRIPTS, is_empty, normalise
from forktune.data.errors import BadRow, SkipRow
from forktune.data.example import Message
from forktune.data.formats.json_text import check_nesting
from forktune.data.formats.messages import MessageReader
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.tool_calls import without_table_nulls

if TYPE_CHECKING:
    from forktune.data.sources.opening import RawRow


class Columns:
    """A view of one row by role. It remembers what was read, so that the rest can be accounted for."""

    def __init__(self, raw: "RawRow", options: ReadOptions) -> None:
        fields = raw.fields
        if isinstance(fields, BadRow | SkipRow):
            raise fields
        if not isinstance(fields, Mapping):
            raise BadRow(f"a row must be an object with named columns, not a {type(fields).__name__}.")
        check_nesting(fields)
        self.fields = fields  # with the ignored columns, which rewards may still read
        self.mapping = options.columns
        self._names = ROLES | {"completion": ROLES["completion"] + TRANSCRIPTS} if options.transcribes else ROLES
        self.by_name = {normalise(key): value for key, value in fields.items()}
        if len(self.by_name) < len(fields):
            raise BadRow(f"two of the columns {self.listing} differ only in case or spacing. Rename one.")
        self._named = {normalise(name) for name in self.mapping.values() if name}
        ignored = set(map(normalise, options.ignore))
        for name in ignored - self._named:
            self.by_name.pop(name, None)
        self.used: dict[str, str] = {}  # column: role
        self._column_of: dict[str, str | None] = {}
        if raw.from_table:
            self.by_name = without_table_nulls(self.by_name, ("tools", self.column_for("tools")))
        # Without a prompt, an answer cannot be plain text.
        has_prompt = options.prompt is not None or self.has("prompt") or self.has("messages")
        self.chats = MessageReader(raw.in_cells or not has_prompt, ignored, options.template.words)

    @property
    def listing(self) -> str:
        return ", ".join(f'"{key}"' for key in self.fields)

    @property
    def unused(self) -> dict[str, Any]:
        return {name: value for name, value in self.by_name.items() if name not in self.used}

    def column_for(self, role: str) -> str | None:
        if role not in self._column_of:
            self._column_of[role] = self._find(role)
        return self._column_of[role]

    def _find(self, role: str) -> str | None:
        if role in self.mapping:
            mapped = self.mapping[role]
            return normalise(mapped) if mapped and normalise(mapped) in self.by_name else None
        present = [name for name in self._names[role] if name in self.by_name and name not in self._named]
        # A table has every column in every row, so an empty one must not hide a filled one.
        filled = [name for name in present if not is_empty(self.by_name[name])]
        return next(iter(filled or present), None)

    def is_left_out(self, role: str) -> bool:
        """Say whether the config sets the role's column to null."""
        return self.mapping.get(role, "") is None

    def has(self, role: str) -> bool:
        column = self.column_for(role)
        return column is not None and self.by_name[column] is not None

    def get(self, role: str) -> Any:
        column = self.column_for(role)
        return None if column is None else self.take(column, role)

    def require(self, role: str) -> Any:
        column = self.column_for(role)
        if column is None:
            raise BadRow(
                f'there is no "{self.mapping.get(role) or role}" column among {self.listing}. '
                f"Name the right one with data.columns.{role}=NAME{self._other_fix(role)}."
            )
        if self.by_name[column] is None:
            raise BadRow(f'"{column}" is null. Give it a value.')
        return self.take(column, role)

    def take(self, column: str, role: str) -> Any:
        self.used[column] = role
        return self.by_name[column]

    def messages(self, value: Any, role: str, column: str) -> list[Message]:
        return self.chats.read(value, role, column)

    def _other_fix(self, role: str) -> str:
        if role in ("prompt", "chosen") and self.has("text") and not (self.has("prompt") or self.has("completion")):
            return ", or set method=sft to learn the text as a document"
        if role == "completion" and not self.has("prompt"):
            return ", or that of plain text with data.columns.text=NAME"
        if role == "prompt":
            return ', or write it in the config, as in prompt: "Transcribe this." or "{title}: {body}" under data'
        if role == "chosen" and (self.has("messages") or self.has("completion")):
            return ", or set method=sft to learn from one answer a row"
        return ""
