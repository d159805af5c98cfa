"""What decides a model's token ids, beside its processor."""

import datetime
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RenderOptions:
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    date: datetime.date = field(default_factory=lambda: datetime.date.today())  # for a template that prints it
    stop_ids: tuple[int, ...] = ()  # those of the model's generation config
    bidirectional_prompt: bool = False  # the model reads a prompt both ways, so no turn can continue another
    first_release: bool = False  # write answers as that release did, for the runs and models that it made
