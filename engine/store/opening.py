"""A run as the commands open it again, and telling that one failed because a file of its model is cut short."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.engine.config import Config
from forktune.engine.config.loading import RawConfig, is_under
from forktune.engine.config.rules import checked_server
from forktune.engine.config.schema import SERVER_SETTINGS, Rollout
from forktune.engine.store import consent, provenance
from forktune.engine.store.folder import PYTHON_EPISODES, PYTHON_REWARDS
from forktune.engine.store.inherited import with_inherited_settings
from forktune.engine.store.saved_step import SavedStep, step_at
from forktune.models.files.names import REWARD_HEAD_FILE

_EPISODE_KEYS = '"tools=[FILE.py:NAME]" and environment=FILE.py:NAME'
SERVER_KEYS = tuple(f"rollout.{key}" for key in SERVER_SETTINGS)
MODEL_KEYS = tuple(
    f"model.{key}" for key in ("revision", "processor", "chat_template", "chat_template_kwargs", "trust_remote_code")
)


def open_run(path: str, overrides: Sequence[str] = (), allowed: Sequence[str] = ()) -> tuple[SavedStep, Config]:
    """Return the step that a path stands for, and its run's config. `overrides` may set what is under `allowed`."""
    saved = step_at(path)
    if saved is None:
        raise InputError(f"{path} is not a run's folder. Give the output_dir of a run, or one of its checkpoints.")
    folder = saved.folder
    named_reference = folder.config().model.reference is not None
    if saved.is_final and folder.was_extended:
        log.warning(
            f"This uses the model of step {saved.step}, where the run last finished. It was then extended, and "
            f"stopped after step {folder.last_logged_step}. For the later weights, name one of {folder.checkpoints}."
        )
    elif not saved.is_final:
        log.info(f"This uses the checkpoint of step {saved.step}.")
    # These names work from any directory, unlike those in the config.
    record = provenance.read(folder.final) if saved.is_final else folder.record.origin
    if not record:
        raise InputError(f"{folder.final} is incomplete, as it has no forktune.json. Copy the run again.")
    model_overrides = [f"model.name={json.dumps(record['start'])}"]
    if named_reference:
        model_overrides.append(f"model.reference={json.dumps(record['reference'])}")
    if folder.config().rollout.server is not None:  # the run's own is probably gone
        model_overrides += [f"rollout.{key}={json.dumps(getattr(Rollout(), key))}" for key in (*SERVER_SETTINGS, "lag")]
    config = folder.config([*model_overrides, *_without_server(overrides)])
    refuse_unread(overrides, allowed)
    return saved, _with_server(config, overrides)


def open_any(name: str, overrides: Sequence[str], allowed: Sequence[str]) -> tuple[SavedStep | None, Config]:
    """As `open_run`. A plain model has no step, and a config of defaults, in which it also takes `MODEL_KEYS`."""
    if step_at(name) is not None:
        return open_run(name, overrides, allowed)
    refuse_unread(overrides, [*(key for key in allowed if key != "model.name"), *MODEL_KEYS])
    own = _without_server(overrides)
    plays = any(is_under(one.partition("=")[0], ("tools", "environment", "rollout")) for one in own)
    method = "reward" if Path(name, REWARD_HEAD_FILE).expanduser().is_file() else "grpo" if plays else "sft"
    # Nothing trains, but only a config with LoRA may be quantised.
    given = RawConfig.read({"method": method, "model": {"name": name, "lora": {}}}).overridden(own)
    return None, _with_server(with_inherited_settings(given.checked()), overrides)


def _without_server(overrides: Sequence[str]) -> list[str]:
    return [override for override in overrides if override.partition("=")[0] not in SERVER_KEYS]


def _with_server(config: Config, overrides: Sequence[str]) -> Config:
    """A server can answer for a run of any method, also one that itself takes no `rollout`."""
    own = [override for override in overrides if override.partition("=")[0] in SERVER_KEYS]
    given = (
        RawConfig.read({"model": {"name": "any"}})
        .overridden(own)
        .completed(lambda given, _: checked_server(given.rollout))
    )
    return config.updated("rollout", **given.model_dump(exclude_unset=True))


def refuse_unread(overrides: Sequence[str], allowed: Sequence[str]) -> None:
    for override in overrides:
        key, _, _ = override.partition("=")
        if not is_under(key, allowed):
            raise InputError(f"override: {key}: this command would ignore it. It reads {', '.join(allowed)}.")


def require_reward_code(saved: SavedStep | None, overrides: Sequence[str], key: str) -> None:
    functions = saved and saved.folder.record.content.get(PYTHON_REWARDS)
    if functions and not any(override.startswith(f"{key}=") for override in overrides):
        raise InputError(
            f"The run also had the reward functions {functions}, which are not in its config. Name all its rewards: "
            f'"{key}=[{{type: python, function: FILE.py:NAME}}]".'
        )


def require_episode_code(saved: SavedStep | None, overrides: Sequence[str], fix: str = _EPISODE_KEYS) -> None:
    """Without its tools and its environment, an agent would be measured on a task that it was not trained for."""
    names = saved and saved.folder.record.content.get(PYTHON_EPISODES)
    if names and not any(override.startswith(("tools=", "environment=")) for override in overrides):
        raise InputError(
            f"The run got {names} from Python, so its config lacks them. Name its tools and environment, as in {fix}."
        )


def make_ready(
    saved: SavedStep | None, config: Config, trusts_code: bool, plugin_overrides: Sequence[str] | None = None
) -> None:
    """Ask before any of the run's code runs, and then see that the step has a model."""
    if saved is None:
        return
    consent.require(saved, config, trusts_code, plugin_overrides)
    if not saved.is_final:
        saved.make_model(config.model.trust_remote_code, config.model.name)
        consent.remember_model(saved, config)


@contextlib.contextmanager
def explaining_damage(saved: SavedStep | None) -> Iterator[None]:
    try:
        yield
    except Exception:  # each library fails in its own way on half a file
        if saved is None:
            raise
        model = saved.model
        damaged = [path for path in sorted(model.glob("*")) if not _is_whole(path)]
        if not damaged:
            raise
        command = "the training command" if model.name == "final" else "this command"
        raise InputError(
            f"{damaged[0]} is damaged or cut short. Copy it again. Or move {model} away and run {command} again, "
            "which writes it anew from its checkpoint."
        ) from None


def _is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
    except (ValueError, SafetensorError):
        return False
    return True
