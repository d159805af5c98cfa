"""The settings without which a tuned model is not the one that was trained. A new run takes them over."""

from pathlib import Path
from typing import Any, TypeVar

from forktune.data.errors import InputError
from forktune.engine.config import Config, SampleConfig
from forktune.engine.store import provenance
from forktune.engine.store.folder import RunFolder
from forktune.models.files.names import is_model

AnyConfig = TypeVar("AnyConfig", Config, SampleConfig)


def with_inherited_settings(config: AnyConfig) -> AnyConfig:
    """A model that was tuned with `enable_thinking: false`, or on 4-bit weights, goes on that way."""
    model = config.model
    of_start = settings_of(model.name)
    inherited = {}
    kwargs = of_start.get("chat_template_kwargs")
    if kwargs and model.chat_template is None:  # another template reads other variables
        inherited["chat_template_kwargs"] = kwargs | model.chat_template_kwargs
    stays_frozen = model.lora is not None or isinstance(config, SampleConfig)
    if of_start.get("quantize") and not model.quantize and stays_frozen and not config.train.shard:
        inherited["quantize"] = of_start["quantize"]
    config = config.model_copy(update={"model": model.model_copy(update=inherited)})
    _check_quantization(config)
    return config


def _check_quantization(config: Config | SampleConfig) -> None:
    """An adapter learns to fit its base's rounded weights, and computes something else on any others."""
    model = config.model
    loaded_in = {"model.name": (model.name, model.quantize), "model.reference": (model.reference, model.quantize)}
    if isinstance(config, Config) and config.teacher is not None and config.teacher.server is None:
        loaded_in["teacher.name"] = config.teacher.name or model.name, config.teacher.quantize or model.quantize
    for key, reward in config.all_rewards.items():
        if reward.type in ("implicit", "classifier"):
            loaded_in[key] = reward.name, model.quantize if reward.type == "implicit" else None
    for key, (name, quantize) in loaded_in.items():
        trained_in = name and settings_of(name).get("quantize")
        if trained_in and trained_in != quantize:
            raise InputError(
                f"{key}: {name} was trained on weights quantised to {trained_in}, and would get others here. "
                f"Run `forktune export {name} FOLDER`, and name that folder in its place."
            )


def settings_of(name: str) -> dict[str, Any]:
    """Return what is known of the `model` section that trained a run, its final/ or a checkpoint."""
    path = Path(name).expanduser()
    if not path.is_dir():
        return {}
    runs = map(RunFolder, (path, path.parent, path.parent.parent))
    run = next((one for one in runs if one.can_be_opened), None)
    record = provenance.read(path)
    is_of_run = record or not is_model(path)  # and not an export that was written into its folder
    return (run.stored_config().tree["model"] if run and is_of_run else {}) | record
