"""What 8-bit weights cost in precision, with bitsandbytes' treatment of outliers and without it."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks import reporting
from forktune.models.files import locate
from forktune.models.io.loading import load_base, load_frozen

_ROWS, _ROW_TOKENS = 16, 256


@torch.no_grad()
def _log_probs(model: Any, ids: Tensor) -> Tensor:
    """Return the distribution of each token but a row's first: [rows, tokens - 1, vocabulary]."""
    return torch.cat([model(row[None]).logits[:, :-1].log_softmax(-1) for row in ids])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.eight_bits", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    location = locate.find(name)
    text = "\n".join(topics.values())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, truncation=True, max_length=_ROWS * _ROW_TOKENS)
    ids = torch.tensor(tokens["input_ids"]).view(_ROWS, _ROW_TOKENS)

    usual = transformers.BitsAndBytesConfig(load_in_8bit=True)
    models = {
        "float32": load_base(location, torch.float32),
        "8 bits, with bitsandbytes' threshold of 6": transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, quantization_config=usual, device_map="cpu"
        ),
        "8 bits, as Forktune runs them": load_frozen(location, torch.float32, "8bit", torch.device("cpu")),
    }
    exact = _log_probs(models["float32"], ids)
    table = []
    for weights, model in models.items():
        log_probs = exact if weights == "float32" else _log_probs(model, ids)
        loss = -log_probs.gather(-1, ids[:, 1:, None]).mean()
        kl = (exact.exp() * (exact - log_probs)).sum(-1).mean()
        table.append({"Weights": weights, "Loss, in nats a token": f"{loss:.3f}", "KL from float32": f"{kl:.3f}"})
    print(reporting.markdown_table(table))


if __name__ == "__main__":
    main()
