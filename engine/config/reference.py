"""Writes the config's page from the schema: `python -m forktune.engine.config.reference > docs/config.md`."""

import inspect
import json
import textwrap
from collections.abc import Sequence

import numpy as np
from pydantic.fields import FieldInfo

from forktune import losses
from forktune.engine.config import reward_schema, schema
from forktune.engine.config.method_specs import METHODS, methods_that_read
from forktune.engine.config.section import Section
from forktune.loss_keywords import KEYWORDS

_INTRODUCTION = """\
<!-- Written by `python -m forktune.engine.config.reference > docs/config.md`. Edit engine/config/*schema.py. -->

# Config

A config is a YAML file. Only `model.name` and `data.train` are required, and `rewards` where the method needs them.
MODPO also needs `loss.weights`.

```yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train: demo:pirate
  eval: 0.1
```

Overrides are dotted keys with YAML values: `train.steps=5`, `rewards.0.scale=2`, `"loss.weights=[1, 0.5]"`. An unknown
key is refused with the nearest known one, and so is a key that the method would ignore, or one that is set twice. Paths
are relative to the working directory. For completion and help in an editor, save `forktune schema > forktune.json` and
start the file with `# yaml-language-server: $schema=forktune.json`.

Of the batch settings, `train.batch_size` and `ppo.minibatch_size` change the result. The pages on
[methods](methods.md), [online methods](online.md), [data](data.md), [losses](python.md#losses) and
[rewards](rewards.md) explain what these keys choose."""

_KEY_HEADER = ("Key", "Default", "Meaning")


def page() -> str:
    fields = schema.Config.model_fields
    plain_keys = [_row(name, fields[name]) for name in ("method", "output_dir", "seed", "tools", "environment")]
    parts = [_INTRODUCTION, _table(_KEY_HEADER, plain_keys), *_methods()]
    for name, field in fields.items():
        kind = field.annotation
        if name == "rewards":
            parts += [f"## {name}", _paragraph(name, field), *_rewards()]
        elif name == "eval_rewards":
            parts += [f"## {name}", _paragraph(name, field), "Each takes the keys of one of the [rewards](#rewards)."]
        elif name == "teacher":
            parts += [f"## {name}", _paragraph(name, field), _table(_KEY_HEADER, _rows(schema.Teacher, "teacher."))]
        elif isinstance(kind, type) and issubclass(kind, Section):
            parts += [f"## {name}", _paragraph(name, field), _table(_KEY_HEADER, _rows(kind, f"{name}."))]
        if kind is schema.Data:
            parts += _sources()
        if kind is schema.Loss:
            parts += _loss_keywords()
    return "\n\n".join(parts) + "\n"


def _methods() -> list[str]:
    rows = [
        (
            f"`{name}`",
            *map(_exponential, spec.learning_rates),
            f"`{spec.loss}`" if spec.loss else "",
            ", ".join(f"`{key}: {_shown(value)}`" for key, value in spec.defaults.items()),
        )
        for name, spec in METHODS.items()
    ]
    header = ("Method", "Rate for LoRA, or a projector alone", "Rate for full weights", "Loss", "Its own defaults")
    introduction = "The rates are those of `train.learning_rate: auto`. Any other key has the default of its section."
    return ["## Each method's defaults", introduction, _table(header, rows)]


def _sources() -> list[str]:
    return [
        "A source that is written as a section takes these keys.",
        _table(_KEY_HEADER, _rows(schema.DataSource)),
        "One that makes prompts from templates takes these instead.",
        _table(_KEY_HEADER, _rows(schema.Templates)),
    ]


def _rewards() -> list[str]:
    parts = ["Every reward takes these keys.", _table(_KEY_HEADER, _rows(reward_schema.RewardBase))]
    for name, kind in reward_schema.reward_types().items():
        parts += [f"### type: {name}", _text(kind.model_fields["type"])]
        shared = ("type", *reward_schema.RewardBase.model_fields)
        rows = [_row(key, field) for key, field in kind.model_fields.items() if key not in shared]
        if rows:
            parts.append(_table(_KEY_HEADER, rows))
    return parts


def _loss_keywords() -> list[str]:
    names = sorted([*losses.names(), *losses.names("unpaired"), *losses.names("divergence")])
    built_in = [name for name in names if losses.get(name).__module__.startswith("forktune.losses.")]
    rows = []
    for name, keyword in KEYWORDS.items():
        takers = [f"`{loss}`" for loss in built_in if name in inspect.signature(losses.get(loss)).parameters]
        listed = "all" if len(takers) == len(built_in) else ", ".join(takers)
        rows.append((f"`loss.{name}`", listed, f"{keyword.meaning} It must be {keyword.expected}."))
    return ["The built-in losses for given answers take these keywords.", _table(("Key", "Losses", "Meaning"), rows)]


def _rows(section: type[Section], prefix: str = "") -> list[tuple[str, ...]]:
    rows = []
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            rows += _rows(type(field.default), f"{prefix}{name}.")
            continue
        rows.append(_row(prefix + name, field))
        if prefix + name == "model.lora":
            rows += _rows(schema.Lora, "model.lora.")
    return rows


def _row(key: str, field: FieldInfo) -> tuple[str, ...]:
    default = "required" if field.is_required() else f"`{_shown(field.default)}`"
    own = [f"`{_shown(spec.defaults[key])}` for `{name}`" for name, spec in METHODS.items() if key in spec.defaults]
    return f"`{key}`", "; ".join([default, *own]), _text(field) + _readers(key)


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _paragraph(key: str, field: FieldInfo) -> str:
    return textwrap.fill(_text(field) + _readers(key, "In training, it"), 120)


def _text(field: FieldInfo) -> str:
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in (field.description or "").split("\n\n"))


def _readers(key: str, subject: str = "It") -> str:
    readers = methods_that_read(key)
    online = methods_that_read("ppo")
    names = [f"`{name}`" for name in readers]
    if set(online) <= set(readers):
        names = [f"`{name}`" for name in readers if name not in online] + ["the online methods"]
    if len(names) > 1:
        names[-2:] = [" and ".join(names[-2:])]
    return f" {subject} is for {', '.join(names)} only." if names else ""


def _exponential(rate: float) -> str:
    return np.format_float_scientific(rate, trim="-", exp_digits=1)


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
