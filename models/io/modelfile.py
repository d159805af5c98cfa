"""An Ollama Modelfile. Ollama's templates are Go's, so this one is made of what the Jinja writes around the turns.

It is then tried on a few chats against the model's own, and each kind on which it differs is named.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from forktune.data.errors import BadRow, SkipRow
from forktune.data.example import Example, text_message
from forktune.data.formats import templated
from forktune.data.formats.options import Markers
from forktune.data.rendering.renderer import Renderer
from forktune.models.families import stop_ids

# Each is a system prompt, and then the user's and the assistant's turns.
_PROBES: dict[str, tuple[str | None, list[str]]] = {
    "a single turn": (None, ["Why?"]),
    "a system prompt": ("Be brief.", ["Why?"]),
    "earlier turns": (None, ["Why?", "So.", "How?", "Thus.", "When?"]),
    "a system prompt and earlier turns": ("Be brief.", ["Why?", "So.", "How?"]),
    "white space around a turn": (None, ["\n Why? \n"]),
    "reasoning in an earlier turn": (None, ["Why?", "<think>\nHm.\n</think>\n\nSo.", "How?"]),
}
_SPLITS_OTHERWISE = (
    "Ollama's own import splits punctuation otherwise than this tokenizer does. For exactly the same prompts, convert "
    "the export with llama.cpp, and name that GGUF file after FROM."
)


class Modelfile(NamedTuple):
    text: str
    limits: list[str]  # sentences on what Ollama will do otherwise than transformers


def modelfile(renderer: Renderer, generation_config: Any, system: str | None, stop: Sequence[str]) -> Modelfile:
    """`system` and `stop` are the run's own."""
    lines = ["FROM ."]
    limits = [_SPLITS_OTHERWISE] if _is_misread_on_import(renderer.tokenizer) else []
    markers = templated.facts_of(renderer).markers
    if not renderer.template_source:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif markers is None:
        limits.append(
            "Ollama cannot express this chat template, so the Modelfile has none. Use llama.cpp with --jinja."
        )
    else:
        system = system if markers.system else None
        lines.append(f'TEMPLATE """{_go_template(markers, system, _added_start(renderer))}"""')
        system = system or _default_system(markers)
        lines += [f'SYSTEM """{system}"""'] if system and _can_be_quoted(system) else []  # the template has it too
        if kinds := _differences(renderer, markers):
            limits.append(
                f"Ollama cannot express all of this chat template, so its prompts differ for: {'; '.join(kinds)}. "
                "llama.cpp with --jinja runs the template itself."
            )

    stops = [*renderer.tokenizer.convert_ids_to_tokens(sorted(stop_ids(generation_config))), *stop]
    lines += [f'PARAMETER stop """{text}"""' for text in stops if _can_be_quoted(text)]
    limits += [f"A Modelfile cannot hold the stop string {text!r}." for text in stops if not _can_be_quoted(text)]
    # Ollama's default of 1.1 would change even the likeliest answer.
    lines.append(f"PARAMETER repeat_penalty {generation_config.repetition_penalty or 1}")
    return Modelfile("".join(f"{line}\n" for line in [*(f"# {limit}" for limit in limits), *lines]), limits)


def _is_misread_on_import(tokenizer: Any) -> bool:
    """Ollama knows a tokenizer by its Split rule. GPT-2's and SmolLM2's leave that to their ByteLevel step."""
    rules = str(getattr(getattr(tokenizer, "backend_tokenizer", None), "pre_tokenizer", ""))
    return "use_regex=True" in rules and "Split(" not in rules


def _go_template(markers: Markers, system: str | None, added_start: str) -> str:
    """Each marker is a quoted string, so that nothing in it is read as a part of the template."""
    opening = _literal(markers.first_user.removeprefix(added_start))
    if markers.system:
        before, after = _literal(markers.system[0].removeprefix(added_start)), _literal(markers.system[1])
        default = before + _literal(system) + after if system else opening
        opening = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + default + "{{ end }}"
    to_answer, to_earlier_answer = _literal(markers.assistant[0]), _literal(markers.assistant[-1])
    lines = [
        opening,
        "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if eq .Role "user" }}{{ .Content }}',
        "{{- if $last }}" + to_answer + "{{ else }}" + to_earlier_answer + "{{ end }}",
        '{{- else if eq .Role "assistant" }}{{ .Content }}',
        "{{- if not $last }}" + _literal(markers.next_user or "") + "{{ end }}",
        "{{- end }}{{ end }}",
    ]
    return "\n".join(lines)


def _as_go_writes(markers: Markers, system: str | None, turns: list[str]) -> str:
    text = system.join(markers.system) if system and markers.system else markers.first_user
    for number, turn in enumerate(turns[:-1]):
        text += turn + ((markers.next_user or "") if number % 2 else markers.assistant[-1])
    return text + turns[-1] + markers.assistant[0]


def _differences(renderer: Renderer, markers: Markers) -> list[str]:
    kinds = []
    for kind, (system, turns) in _PROBES.items():
        chat = [text_message("system", system)] if system else []
        chat += [text_message("assistant" if number % 2 else "user", turn) for number, turn in enumerate(turns)]
        with contextlib.suppress(BadRow, SkipRow):  # the model's own template refuses such a chat
            ours = renderer.tokenizer.encode(_as_go_writes(markers, system, turns), add_special_tokens=False)
            kinds += [kind] if ours != renderer.first_prompt(Example(chat, [])).prompt else []
    source = str(renderer.template_source)
    return kinds + ["tools, which it leaves out"] * ("tools" in source) + ["today's date"] * ("strftime_now" in source)


def _default_system(markers: Markers) -> str | None:
    if markers.system is None:
        return None
    before, after = markers.system
    between = markers.first_user.removeprefix(before).removesuffix(after)
    return between if before + between + after == markers.first_user else None


def _added_start(renderer: Renderer) -> str:
    """Ollama begins a prompt with the token that the tokenizer would add."""
    tokenizer = renderer.tokenizer
    return tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""


def _literal(text: str) -> str:
    escapes = {"\n": "\\n", "\\": "\\\\", '"': "\\x22"}
    escaped = "".join(escapes.get(one, one if one.isprintable() else f"\\U{ord(one):08x}") for one in text)
    return f'{{{{ "{escaped}" }}}}' if text else ""


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes, and its reader drops what is not printable."""
    return '"""' not in text and not text.endswith('"') and text.replace("\n", "").replace("\t", "").isprintable()
