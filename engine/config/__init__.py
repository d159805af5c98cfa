"""The config: its schema, the rules that span keys, and reading it from YAML. Nothing here imports torch."""

from forktune.engine.config.loading import dump_config, recipes
from forktune.engine.config.reward_schema import RewardSettings
from forktune.engine.config.rules import check_complete, check_trainable, plugin_files
from forktune.engine.config.schema import Config, SampleConfig

__all__ = [
    "Config", "RewardSettings", "SampleConfig", "check_complete", "check_trainable", "dump_config", "plugin_files",
    "recipes",
]  # fmt: skip
