"""The config: its schema, the rules that span keys, and reading it from YAML. Nothing here imports torch."""

from forktune.engine.config.loading import dump_config, recipes
from forktune.engine.config.rules import check_complete
from forktune.engine.config.schema import Config

__all__ = ["Config", "check_complete", "dump_config", "recipes"]
