"""Telling a response's answer from the reasoning before it, which is no answer and earns nothing."""

import re

from forktune.data.rendering.renderer import Renderer
from forktune.engine.rewards.base import RewardInput

# What opens reasoning, and what then begins the answer.
_MARKERS = {
    r"<think>": r"</think>",
    r"\[THINK\]": r"\[/THINK\]",  # Mistral
    r"<\|channel>": r"<channel\|>",  # Gemma
    r"<\|channel\|>": r"<\|channel\|>final\b.{0,40}?<\|message\|>",  # gpt-oss, where every other channel is work
    r"<\|content_thinking\|>": r"<\|content_text\|>",  # Inkling
    r"<\|START_THINKING\|>": r"<\|END_THINKING\|>",  # Cohere
    r"to=self<\|message\|>": r"to=user<\|message\|>",  # Muse
    r"<seed:think>": r"</seed:think>",
    r"◁think▷": r"◁/think▷",  # Kimi
}
_OPENING = re.compile("|".join(_MARKERS))
_CLOSING = re.compile("|".join(_MARKERS.values()))
_ENDS_IN_AN_OPENING = re.compile(rf"(?:{_OPENING.pattern})\s*\Z")
_PROMPT_TOKENS = 32  # of its end, which hold a marker even if that is spelled byte by byte


def after_reasoning(text: str) -> str:
    """Return what follows the text's reasoning. That is nothing if the reasoning never ends."""
    answer = _CLOSING.split(text)[-1]
    return "" if _OPENING.search(answer) else answer


def after_leading_reasoning(text: str) -> str:
    """As `after_reasoning`, for a text that may talk about reasoning, so that only a marker at its start opens any."""
    answer = _CLOSING.split(text)[-1]
    return "" if _OPENING.match(answer.lstrip()) else answer


def final_answers(group: RewardInput, renderer: Renderer) -> list[str]:
    """Return each response without its reasoning. A template may have opened that at the end of the prompt."""
    opening = None
    if group.is_sampled:
        opening = _ENDS_IN_AN_OPENING.search(renderer.text(group.row.prompt_ids[-_PROMPT_TOKENS:], special=True))
    return [after_reasoning(opening[0] + text if opening else text) for text in group.texts]
