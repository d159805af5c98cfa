"""The user's own function: `function(prompts=[str], responses=[str], rows=[dict])` returns a number for each."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from forktune.data.encoding import Encoder
from forktune.data.errors import InputError
from forktune.data.storage import digest, file_digest
from forktune.engine.config import plugins, schema
from forktune.engine.rewards.base import Responses, Reward
from forktune.engine.training.model_set import Session

_ARGUMENTS = ("prompts", "responses", "rows")


def build(settings: schema.PythonReward, session: Session) -> Reward:
    reward = Function(plugins.load_function(settings.function), session.encoder)
    if settings.cache:  # only on request: the function may depend on far more than its file
        file, _, name = settings.function.rpartition(":")
        reward.fingerprint = digest(file_digest(Path(file).expanduser()), name, session.encoder.sampling_rate)
    return reward


class Function(Reward):
    def __init__(self, function: Callable[..., Any], encoder: Encoder) -> None:
        self.function, self.encoder = function, encoder
        self.name = plugins.name_of(function)
        signature = inspect.signature(function)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self.wanted = [name for name in _ARGUMENTS if takes_any or name in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self.wanted))
        except TypeError as error:
            raise InputError(
                f"The reward {self.name} is called with prompts, responses and rows, but is {error}."
            ) from None

    def __call__(self, groups: Sequence[Responses]) -> Sequence[Any]:
        if not groups:
            return []
        arguments: dict[str, list[Any]] = {name: [] for name in _ARGUMENTS}
        for row, texts, _ in groups:
            decoded = self.encoder.decode(row.example) if "rows" in self.wanted else {}
            columns = row.example.columns | {f"{kind}s": decoded.get(kind, []) for kind in ("image", "audio")}
            arguments["prompts"] += [row.example.prompt_text] * len(texts)
            arguments["responses"] += texts
            arguments["rows"] += [dict(columns) for _ in texts]
        try:
            values = self.function(**{name: arguments[name] for name in self.wanted})
        except Exception as error:  # the user's code may raise anything
            failure, place = plugins.describe(error), groups[0].row.place
            if len(groups) > 1:
                for group in groups:  # one at a time, so that the row at fault raises under its own name
                    self([group])
                place = f"the batch that starts at {place}"
            raise InputError(f"{place}: the reward {self.name} raised {failure}") from error
        values = values.tolist() if hasattr(values, "tolist") else values
        return list(values) if hasattr(values, "__iter__") and not isinstance(values, str | Mapping) else [values]
