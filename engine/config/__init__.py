"""The config: its schema, the rules that span keys, and reading it from YAML. Nothing here imports torch."""

from engine.config.loading import dump_config, load_config, recipes
from engine.config.rules import check_complete
from engine.config.schema import Config

__all__ = ["Config", "check_complete", "dump_config", "load_config", "recipes"]
