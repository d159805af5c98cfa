"""Prompts that were put into a chat template before they were saved. The model's own is undone, and another refused."""

import functools
import re
from typing import TYPE_CHECKING

from forktune.data.errors import BadRow
from forktune.data.example import Message, text_message, text_of, with_text
from forktune.data.formats.options import Markers, TemplateFacts
from forktune.data.rendering.template import TEMPLATE_ERRORS, ChatTemplate, Dialect

if TYPE_CHECKING:
    from forktune.data.rendering.renderer import Renderer

_SLOT = "ForktuneSlot"
# How well-known templates begin a user's turn, and an assistant's.
_KNOWN_MARKERS = (
    (r"<\|im_start\|>(?:user|system)", r"<\|im_start\|>assistant"),
    (r"\[INST\]", r"\[/INST\]"),
    (r"<\|start_header_id\|>(?:user|system)", r"<\|start_header_id\|>assistant<\|end_header_id\|>"),
    (r"<start_of_turn>user", r"<start_of_turn>model"),
    (r"<\|(?:user|system)\|>", r"<\|assistant\|>"),
    (r"<\|start\|>(?:user|system)", r"<\|start\|>assistant"),
    (r"<｜User｜>", r"<｜Assistant｜>"),
    (r"### ?(?:Instruction|Human|User):", r"### ?(?:Response|Assistant):"),
    (r"\b(?:USER|HUMAN|User|Human):", r"\b(?:ASSISTANT|Assistant):"),
)
_KNOWN_PATTERNS = [(re.compile(user), re.compile(assistant)) for user, assistant in _KNOWN_MARKERS]
_MAY_HAVE_MARKERS = ("<|", "[INST]", "<start_of_turn>", "<｜", "###", "ASSISTANT:", "Assistant:")
_BEGINNING_TOKEN = re.compile(r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<｜begin▁of▁sentence｜>)?\s*")
_OPEN_REASONING = re.compile(r"\s*(?:<think>\s*(?:</think>)?)?\s*")


def facts_of(renderer: "Renderer") -> TemplateFacts:
    if not renderer.template_source:
        return TemplateFacts()
    words = re.findall(r"""(?:\.|['"])(\w+)""", str(renderer.template_source))
    return TemplateFacts(tuple(sorted(set(words))), _markers(renderer))


def _markers(renderer: "Renderer") -> Markers | None:
    template = ChatTemplate(renderer.processor, renderer.template_source, renderer.options)

    def around(*roles: str, text: str = _SLOT) -> list[str] | None:
        """Return what the template writes before, between and after turns of these roles."""
        chat = [text_message(role, text) for role in roles]
        for dialect in (Dialect(), Dialect(other_content=True)):
            try:
                pieces = template.render(chat, None, dialect, generation_prompt=True).split(_SLOT)
            except TEMPLATE_ERRORS:
                continue
            if len(pieces) == len(roles) + 1 and "'type': 'text'" not in pieces[0]:
                return pieces
        return None

    single = around("user")
    if single is None or not single[1].strip():
        return None
    system = around("system", "user")
    longer = around("user", "assistant", "user")
    already_ended = around("user", text=_SLOT + single[1])
    return Markers(
        first_user=single[0],
        system=(system[0], system[1]) if system else None,
        assistant=(single[1], longer[1]) if longer else (single[1],),
        next_user=longer[2] if longer else None,
        end=renderer.text([renderer.end_of_turn], special=True),
        writes_them_once=already_ended is not None and already_ended[1] == single[1],
    )


def chat_in(prompt: str, markers: Markers | None) -> list[Message] | None:
    """Return the turns of a prompt that has the model's own markers, or None if it is plain text."""
    if markers is None or (markers.writes_them_once and prompt.rstrip().endswith(markers.assistant[0].strip())):
        return None
    chat = _parsed(prompt, markers)
    for text in map(text_of, chat) if chat else [prompt]:
        _refuse_markers(text)
    return chat


def last_answer_apart(text: str, markers: Markers | None) -> tuple[str, str] | None:
    """Return the prompt and the last answer of a whole chat that has the model's own markers."""
    if markers is None or not any(map(str.strip, markers.assistant)):
        return None
    start = max((match.end() for match in _patterns(markers)[1].finditer(text)), default=0)
    if not (start and _parsed(text[:start], markers)):
        return None
    if _patterns(markers)[2].search(text, start):
        raise BadRow("the chat does not end with an assistant turn, so there is no answer to learn. Add one.")
    return text[:start], text[start:]


def refuse_written_chat(text: str) -> None:
    """As a document, it would teach the spelling of its markers."""
    for user_marker, assistant_marker in _KNOWN_PATTERNS:
        user = user_marker.search(text)
        begins = user and not user[0].endswith(":") and _BEGINNING_TOKEN.fullmatch(text, 0, user.start())
        if user and begins and assistant_marker.search(text, user.end()):
            raise BadRow(
                f'the text is a chat in a template, with "{user[0]}", and not a document. Give its turns as '
                '"messages", in the file or with data.map.'
            )


def without_end(answer: list[Message], markers: Markers) -> list[Message]:
    """The answer to a templated prompt may have the template's space before it, and its end of turn."""
    *earlier, last = answer
    if [part["type"] for part in last["content"]] != ["text"]:
        return answer
    return [*earlier, with_text(last, text_of(last).rstrip().removesuffix(markers.end).strip())]


def _parsed(prompt: str, markers: Markers) -> list[Message] | None:
    text = prompt.rstrip()
    if not text.endswith(tuple(marker.split()[-1] for marker in markers.assistant if marker.strip())):
        return None
    opening, assistant, next_user = _patterns(markers)
    start = opening.match(text)
    if start is None:
        return None
    *exchanges, rest = assistant.split(text[start.end() :])
    if rest or not exchanges:
        return None
    system = start.groupdict().get("system")
    chat = [text_message("system", system)] if system else []
    chat.append(text_message("user", exchanges[0]))
    for exchange in exchanges[1:]:
        turns = next_user.split(exchange)
        if len(turns) != 2:
            return None
        chat += [text_message("assistant", turns[0]), text_message("user", turns[1])]
    return chat


@functools.cache
def _patterns(markers: Markers) -> tuple[re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
    def loose(text: str) -> str:
        """People space markers in their own way."""
        return r"\s{0,4}" + r"\s{0,4}".join(map(re.escape, text.split())) + r"\s{0,4}"

    def endings(text: str) -> str:
        """They may also have left out the first token, or the default system prompt."""
        starts = [match.start() for match in re.finditer(r"^|[<\[#]|\b[A-Z]", text)]
        return "|".join(loose(text[start:]) for start in starts)

    openings = [endings(markers.first_user)]
    if markers.system:
        before, after = markers.system
        may_lack = "?" if _BEGINNING_TOKEN.fullmatch(before) else ""
        openings.append(f"(?:{endings(before)}){may_lack}(?P<system>.*?){loose(after)}")
    assistant = "|".join(map(loose, sorted(filter(str.strip, markers.assistant), key=len, reverse=True)))
    next_user = loose(markers.next_user) if markers.next_user and markers.next_user.strip() else "(?!)"
    return re.compile("|".join(openings), re.DOTALL), re.compile(assistant), re.compile(next_user)


def _refuse_markers(text: str) -> None:
    """Text that only mentions a marker stays text. A templated prompt has two, and begins or ends with one."""
    if not any(sign in text for sign in _MAY_HAVE_MARKERS):
        return
    for user_marker, assistant_marker in _KNOWN_PATTERNS:
        user = user_marker.search(text)
        assistants = list(assistant_marker.finditer(text, user.end())) if user else []
        if user is None or not assistants:
            continue
        is_in_words = user[0].endswith(":")  # as in a transcript that is quoted, to be summarised
        begins = not is_in_words and _BEGINNING_TOKEN.fullmatch(text, 0, user.start())
        if begins or _OPEN_REASONING.fullmatch(text, assistants[-1].end()):
            raise BadRow(
                f'the prompt is already in a chat template, with "{user[0]}" and "{assistants[-1][0]}", and the '
                "model's own would be put around that. Remove those markers, in the file or with data.map. If they "
                'are meant as text, give the prompt as [{"role": "user", "content": ...}].'
            )
