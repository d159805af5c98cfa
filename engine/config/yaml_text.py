"""YAML as a config needs it: 1e-5 is a number, a repeated key is an error, and aliases cannot explode."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from forktune.data import limits
from forktune.data.errors import InputError


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    pass


# YAML 1.1, which PyYAML follows, reads 1e-5 as text, 010 as eight, 1:30 as ninety and 2024-01-01 as a date.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":int", ":float", ":timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?(0|[1-9][0-9_]*)$"), list("-+0123456789"))
_FLOAT = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$")
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, list("-+.0123456789"))

_PROMPT_KEYS = ("prompt", "system")
_NO_COMMENT = re.compile(r"[ \t]+#\S")  # as in #### or #1


def parse(text: str, origin: str, has_comments: bool = True) -> tuple[Any, dict[str, int]]:
    """Return the value, and the line of each dotted key in it."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        lines = _key_lines(root, origin)
        if has_comments:
            _refuse_text_as_comment(root, text, origin)
        value = None if root is None else loader.construct_document(root)
        return value, lines
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces, not tabs." if "'\\t'" in str(error) else "Check the indentation and the quotes."
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}. {fix}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin}: not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise InputError(f"{origin}: nested more than {limits.NESTING} levels deep. Flatten it.") from None


def _key_lines(root: Any, origin: str) -> dict[str, int]:
    """Walk the document with its aliases expanded, which is also where repeated keys and the limits are caught."""
    lines: dict[str, int] = {}
    pending: list[tuple[tuple[str, ...], Any]] = [((), root)]
    values = 1
    characters = 0
    while pending:
        path, node = pending.pop()
        if len(path) > limits.NESTING:
            raise RecursionError
        seen = set()
        for name, line, child in _children(node, origin):
            key = ".".join((*path, name))
            if name in seen:
                raise InputError(f"{origin}, line {line}: {key} is set twice, and the first would be lost. Keep one.")
            values += 1
            characters += len(key) + (len(child.value) if isinstance(child, yaml.ScalarNode) else 0)
            if values > limits.CONFIG_VALUES:
                raise _too_much(origin, f"{limits.CONFIG_VALUES:,} values")
            if characters > limits.CONFIG_CHARACTERS:
                raise _too_much(origin, f"{limits.CONFIG_CHARACTERS:,} characters")
            seen.add(name)
            lines[key] = line
            pending.append(((*path, name), child))
    return lines


def _refuse_text_as_comment(root: Any, text: str, origin: str) -> None:
    """Without quotes, "End with #### and the number." would be only "End with"."""
    pending = [root]
    while pending:
        for name, line, node in _children(pending.pop(), origin):
            if name != "columns":  # whose values are only names
                pending.append(node)
            is_plain_prompt = name in _PROMPT_KEYS and node.tag.endswith(":str") and not node.style
            if is_plain_prompt and _NO_COMMENT.match(text, node.end_mark.index):
                raise InputError(
                    f"{origin}, line {line}: {name}: YAML takes all from the # on for a comment. Put the text in "
                    "quotes. If it is a comment, begin it with one # and a space."
                )


def _children(node: Any, origin: str) -> Iterator[tuple[str, int, Any]]:
    """Yield the name, the line and the node of each item of a mapping or a list."""
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield str(index), item.start_mark.line + 1, item
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(
                    f"{origin}, line {line}: not valid YAML: a key is a list or a mapping. Check the quotes."
                )
            yield key.value, line, value


def _too_much(origin: str, limit: str) -> InputError:
    return InputError(f"{origin}: more than {limit} once aliases are expanded. Use fewer.")


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
