"""The model card of an exported run. Users' text appears only in code blocks and in the YAML header."""

import re
from pathlib import Path

from forktune.engine.config import dump_config, yaml_text
from forktune.engine.report.page import held_out_figures
from forktune.engine.runs.saved_step import SavedStep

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


def model_card(saved: SavedStep, name: str, multimodal: bool, rewritten: list[str], is_classifier: bool) -> str:
    """`rewritten` names the parts whose files are not the base model's own."""
    folder = saved.folder
    step = saved.step
    config = folder.config()
    header = {"library_name": "transformers", "tags": ["forktune", config.method]}
    base = config.model.name
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base) and not Path(base).exists()
    if is_hub_id:
        header["base_model"] = base
    model, processor = ("MultimodalLM", "Processor") if multimodal else ("CausalLM", "Tokenizer")
    use = (
        f"from transformers import AutoModelFor{model}, Auto{processor}\n\npath = {name!r}\n"
        f"model = AutoModelFor{model}.from_pretrained(path)\n"
        f"{processor.lower()} = Auto{processor}.from_pretrained(path)\n"
    )
    if config.model.chat_template_kwargs:
        use += f"template_kwargs = {config.model.chat_template_kwargs!r}  # give these to apply_chat_template\n"
    if config.spec.head == "reward":
        use += _REWARD_USE + (_CLASSIFIER_USE if is_classifier else "")
    needs = "Its config and tokenizer files are the base model's own, so a program that reads the base reads this too."
    if rewritten:
        needs = (
            f"It needs transformers 5 or later, which wrote the files of its {' and '.join(rewritten)}. "
            "Version 4 may refuse those, or misread them without a word."
        )
    before, after = held_out_figures(folder, folder.read("summary.json"), step)
    config_text = (folder.path / "config.yaml").read_text(encoding="utf-8")
    if saved.is_final and folder.was_extended:  # the run's config is that of its extension
        config_text = yaml_text.dump(
            dump_config(config.updated("train", steps=folder.read("summary.json").get("steps", step)))
        )
    figures = "".join(
        f"{key:<40}{before.get(key, float('nan')):>12.4g}{value:>12.4g}\n" for key, value in after.items()
    )
    no_figures = "This step was not evaluated." if before else "The run had no held-out data."
    sections = [
        f"---\n{yaml_text.dump(header)}---",
        f"# A model tuned by {config.method} with Forktune",
        f"These are its weights after step {step}. The starting model's licence and limits apply to this one too.",
        "## Use",
        needs,
        _fenced(use, "python"),
        "## Held-out figures",
        _fenced(f"{'':<40}{'start':>12}{'tuned':>12}\n{figures}") if figures else no_figures,
        "## Data",
        _fenced("\n".join(folder.read("run.json")["data"])),
        "## Config",
        _fenced(config_text, "yaml"),
    ]
    return "\n\n".join(sections) + "\n"


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
