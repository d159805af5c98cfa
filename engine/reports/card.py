"""The model card of an exported run.

Cards get uploaded, so it leaves out the config's free text, which is where addresses, rubrics and paths are.
"""

import re
from collections.abc import Iterator
from typing import Any

from forktune.data.log import printable
from forktune.engine.config import Config, dump_config, yaml_text
from forktune.engine.reports.page import held_out_metrics
from forktune.engine.store.provenance import published_name
from forktune.engine.store.saved_step import SavedStep
from forktune.models import families

_PRIVATE = object()

_REWARD_USE = """
from safetensors.torch import load_file

# The reward is a linear head on the last hidden state at the answer's end-of-turn token, which `inputs` must end with.
head = load_file(path + "/reward_head.safetensors")["weight"][0]
reward = model(**inputs, output_hidden_states=True).hidden_states[-1][0, -1].float() @ head
"""


_CLASSIFIER_USE = """
# Or as a classifier. The chat template ends a chat with that token; without a template, add the end-of-text token.
from transformers import AutoModelForSequenceClassification

reward = AutoModelForSequenceClassification.from_pretrained(path)(**inputs).logits[0, 0]
"""


def model_card(saved: SavedStep, name: str, model_config: Any, rewritten: list[str], is_classifier: bool) -> str:
    """`rewritten` names the parts whose files are not the base model's own."""
    folder = saved.folder
    step = saved.step
    config = folder.config()
    header = {"library_name": "transformers", "tags": ["forktune", config.method]}
    base = published_name(str(saved.model))
    parts = getattr(model_config, "assembled_from", [])
    if base or parts:
        header["base_model"] = base or parts
    takes_media = families.takes_media(model_config)
    model, processor = ("MultimodalLM", "Processor") if takes_media else ("CausalLM", "Tokenizer")
    use = (
        f"from transformers import AutoModelFor{model}, Auto{processor}\n\npath = {name!r}\n"
        f"model = AutoModelFor{model}.from_pretrained(path)\n"
        f"{processor.lower()} = Auto{processor}.from_pretrained(path)\n"
    )
    if config.spec.head == "reward":
        use += _REWARD_USE + (_CLASSIFIER_USE if is_classifier else "")
    needs = "Its config and tokenizer files are the base model's own, so a program that reads the base reads this too."
    if rewritten:
        needs = (
            f"It needs transformers 5 or later, which wrote the files of its {' and '.join(rewritten)}. "
            "Version 4 may refuse those, or misread them without a word."
        )
    summary = folder.summary
    before, after = held_out_metrics(folder, summary, step)
    settings = _hyperparameters(config)
    if saved.is_final and folder.was_extended:  # the run's config is that of its extension
        settings["train"]["steps"] = summary.get("steps", step)
    metrics = "".join(
        f"{key:<40}{before.get(key, float('nan')):>12.4g}{value:>12.4g}\n"
        for key, value in after.items()
        if not key.startswith("eval/sources/")  # these have their files' names
    )
    no_figures = "This step was not evaluated." if before else "The run had no held-out data."
    sections = [
        f"---\n{yaml_text.dump(header)}---",
        f"# A model tuned by {config.method} with Forktune",
        f"These are its weights after step {step}. {_descent(base, parts, config)}",
        "## Use",
        needs,
        _fenced(use, "python"),
        "## Held-out metrics",
        _fenced(f"{'':<40}{'start':>12}{'tuned':>12}\n{metrics}") if metrics else no_figures,
        "## Settings",
        _fenced(yaml_text.dump(settings), "yaml"),
    ]
    return "\n\n".join(sections) + "\n"


def _descent(base: str | None, parts: list[str], config: Config) -> str:
    name = " and ".join(f"`{one}`" for one in ([base] if base else parts)) or "a model from a local folder"
    text = f"It goes back to {name}, whose licence and limits apply to this one too."
    if base not in (None, config.model.name):
        text += " This run began from an earlier stage of tuning, which is the `start` of any metrics below."
    if config.model.quantize:
        text += f" It trained on weights quantised to {config.model.quantize}, and holds those, expanded."
    return text


def _hyperparameters(config: Config) -> dict[str, Any]:
    """Return the config's numbers and switches, and those of its words that are not the user's own."""
    words = set(_choices(Config.model_json_schema()))
    if config.loss.name is not None and config.loss.name.isidentifier():  # the user's own has its file's path
        words.add(config.loss.name)
    if config.model.lora is not None and isinstance(config.model.lora.target_modules, list):
        words.update(config.model.lora.target_modules)

    def public(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: kept for key, one in value.items() if (kept := public(one)) is not _PRIVATE}
        if isinstance(value, list):
            items = [public(one) for one in value]
            return _PRIVATE if _PRIVATE in items else items
        is_public = value in words if isinstance(value, str) else isinstance(value, int | float | None)
        return value if is_public else _PRIVATE

    return public(dump_config(config))


def _choices(schema: Any) -> Iterator[Any]:
    """Yield every value that a JSON schema offers by name."""
    if isinstance(schema, dict):
        yield from schema.get("enum", [schema["const"]] if "const" in schema else [])
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        yield from _choices(part)


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text.rstrip())}\n{fence}"
