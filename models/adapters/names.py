"""The names of our adapters, and how peft names what it wraps."""

TRAINED = "trained"
START = "start"  # the adapter that `model.name` came with
PEFT_PREFIX = "base_model.model."  # of the names in peft's files


def unwrapped(path: str) -> str:
    """Return the path that a module or a weight had before peft wrapped it."""
    return path.replace(".base_layer", "")
