"""The ways in which chat templates write tool calls, each as a response template for transformers' `parse_response`.

None is tied to a model's name. `call_parser.py` takes the first that reads back what the model's own template writes.
"""

from typing import Any

_OPENS_REASONING = "|".join(
    (
        r"<think>|\[THINK\]|<\|channel>thought",
        r"<\|channel\|>analysis<\|message\|>|<\|content_thinking\|>| ?to=self<\|message\|>",
    )
)
_CLOSES_REASONING = r"</think>|\[/THINK\]|<channel\|>|<\|end\|>|<\|end_message\|>|<\|eom\|>"
# What stands between the parts of a turn, and is no text of the model's.
_MARKUP = "|".join(
    (
        r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)<\|message\|>| ?to=user<\|message\|>|<\|end\|>",
        r"<\|message_model\|>|<\|content_text\|>|<\|end_message\|>|<\|eom\|>",
        r"</?｜DSML｜ ?\w*calls>|</function_calls>",
    )
)
_NAME = r"(?P<name>[\w.-]+)"
_JSON_STRING = r'"(?:\\.|[^"\\])*+"'
_JSON_VALUE = rf'{_JSON_STRING}|(?P<nested>[\[{{](?:{_JSON_STRING}|[^\[\]{{}}"]|(?&nested))*+[\]}}])|[^,]+'
_JSON_OR_TEXT = {"name": "json", "args": {"allow_non_json": True}}


def _format(opening: str, closing: str, content: str, arguments: str = "{content}", **options: Any) -> dict[str, Any]:
    """The name is in `opening`, or else beside the `arguments` in a JSON object."""
    name = "{name}" if "?P<name>" in opening or content == "python-call-list" else "{content.name}"
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "content": content,
        "content_args": options,
        "repeats": True,
        "transform": {"type": "function", "function": {"name": name, "arguments": arguments}},
        "transform_each": content == "python-call-list",
    }


def _tagged(opening: str, closing: str, argument: str, **options: Any) -> dict[str, Any]:
    """Each argument is text in tags of its own, and gets its type from the tool's schema."""
    return _format(opening, closing, "xml-inline", tag_pattern=argument, **options)


CALL_FORMATS = {
    "Hermes and Qwen": _format(r"<tool_call>", r"</tool_call>", "json", "{content.arguments}"),
    "Qwen Coder and Nemotron": _tagged(
        rf"<tool_call>\s*<function={_NAME}>|<tool_call>",
        r"</tool_call>",
        r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "GLM and Laguna": _tagged(
        rf"<tool_call>\s*{_NAME}?",
        r"</tool_call>",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "Llama": _format(r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")', r"\Z", "json", "{content.parameters}"),
    "Mistral": _format(rf"\[TOOL_CALLS\](?:{_NAME}\[ARGS\])?", r"(?=\[TOOL_CALLS\])|\Z", "json"),
    "Gemma": _format(
        rf"<\|tool_call>(?:call:{_NAME})?",
        r"<tool_call\|>",
        "json",
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
    ),
    # The recipient stands before the channel in the template, and after it in what the model writes.
    "gpt-oss": _format(
        rf"(?:<\|channel\|>commentary)? ?to=functions\.{_NAME}(?:(?!<\|message\|>).){{0,80}}<\|message\|>",
        r"\Z",
        "json",
    ),
    "LFM": _format(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list", "{arguments}"),
    "OLMo": _tagged(
        rf"(?:<function_calls>|(?<=<function_calls>.*\))\n){_NAME}\(|<function_calls>",
        r"\)(?=\n|</function_calls>)",
        rf"(?P<key>\w+)=(?P<value>{_JSON_VALUE})",
        value_parser={"name": "json"},
    ),
    "DeepSeek": _tagged(
        rf'<｜DSML｜ ?invoke name="{_NAME}">',
        r"</｜DSML｜ ?invoke>",
        r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="(?P<is_text>\w+)">(?P<value>.*?)</｜DSML｜ ?parameter>',
        value_parser_by={"group": "is_text", "parsers": {"false": _JSON_OR_TEXT}},
    ),
    "Muse": _tagged(
        rf' ?to=[\w.-]+<\|message\|><atem:function_calls>\s*<atem:invoke name="{_NAME}">',
        r"</atem:function_calls>",
        r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
    ),
    "Inkling": _format(r"[\w.-]*<\|content_invoke_tool_json\|>", r"<\|end_message\|>", "json", "{content.args}"),
}


def response_template(call_format: dict[str, Any]) -> dict[str, Any]:
    """A call within the reasoning is only thought of, and is not made."""
    return {
        # Of the prompt, only reasoning that it leaves open is a part of the turn.
        "start_anchor_pattern": rf"\A.*?(?=(?:{_OPENS_REASONING})\s*\Z|\Z)",
        "fields": {
            "reasoning_content": {"open_pattern": _OPENS_REASONING, "close_pattern": _CLOSES_REASONING},
            "tool_calls": call_format,
            "content": {"close_pattern": _MARKUP, "content_args": {"strip": False}, "repeats": True, "join": ""},
        },
    }
