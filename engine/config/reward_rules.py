"""Rules for the lists of rewards."""

import re

from forktune.engine.config.key_checks import KeyMistake, check_function_name, check_url
from forktune.engine.config.reward_schema import (
    JUDGE_KEY_VARIABLE,
    RESERVED_LABELS,
    ClassifierReward,
    ClipReward,
    OverlongReward,
    RewardSettings,
)


def check_rewards(section: str, rewards: list[RewardSettings], are_margins: bool, token_limit: int | None) -> None:
    """`token_limit` is that of the responses which they score, where those are sampled."""
    taken_labels = set(RESERVED_LABELS)
    for index, reward in enumerate(rewards):
        key = f"{section}.{index}"
        if reward.label in taken_labels:
            raise KeyMistake(f"{key}.label", f'"{reward.label}" is taken. Choose another label.')
        if reward.label is not None:
            taken_labels.add(reward.label)
        if reward.type == "column" and not are_margins:
            raise KeyMistake(key, "a column reward cannot score new samples, so it is for modpo's margins only.")
        if reward.type == "overlong":
            _check_overlong(key, reward, token_limit)
        if reward.type == "iou" and (reward.column_units is None) != (reward.response_units is None):
            raise KeyMistake(key, "give both column_units and response_units, or neither.")
        if reward.type == "judge":
            check_url(f"{key}.url", reward.url, JUDGE_KEY_VARIABLE)
            for field in reward.request.keys() & {"model", "messages", "stream", "api_key"}:
                raise KeyMistake(f"{key}.request.{field}", "Forktune sets this itself. Remove it.")
        if reward.type == "python":
            check_function_name(f"{key}.function", reward.function)
            if reward.cache and not are_margins:
                raise KeyMistake(f"{key}.cache", "only modpo's margins are cached. Remove it.")
        if reward.type == "classifier" and reward.template is not None:
            _check_classifier_template(key, reward)
        if reward.type == "clip" and reward.images is None:
            for name in ("class_column", "images_per_class"):
                if getattr(reward, name) != ClipReward.model_fields[name].default:
                    raise KeyMistake(f"{key}.{name}", "this has no effect without images, the folder of classes.")


def _check_classifier_template(key: str, reward: ClassifierReward) -> None:
    names = set(re.findall(r"\{(\w+)\}", reward.template or ""))
    if names - {"prompt"} != {"response"}:
        raise KeyMistake(f"{key}.template", "this needs {response}, may have {prompt}, and has no other placeholder.")
    if not reward.with_prompt:
        raise KeyMistake(f"{key}.with_prompt", "the template says whether the prompt is shown. Remove this.")


def _check_overlong(key: str, reward: OverlongReward, limit: int | None) -> None:
    if limit is None:
        raise KeyMistake(key, "this method samples no responses, so it has no length limit. Use type: length.")
    if reward.tokens is not None and reward.tokens > limit:
        limit_key = "train.eval_max_new_tokens" if key.startswith("eval_rewards") else "rollout.max_new_tokens"
        raise KeyMistake(f"{key}.tokens", f"this is more than {limit_key}, {limit}. Lower it.")
