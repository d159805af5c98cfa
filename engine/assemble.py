"""Assemble a small Qwen2-Audio model from a Whisper encoder and a chat model, to try audio on a laptop."""

import sys
from pathlib import Path

from forktune.data.errors import InputError
from forktune.data.storage import atomic_new
from forktune.engine.commands import parsing


def main(arguments: parsing.Arguments = None) -> None:
    parser = parsing.parser("assemble", __doc__)
    parser.add_argument("out", type=Path, help="a new folder for the model")
    parser.add_argument("--encoder", default="openai/whisper-tiny")
    parser.add_argument("--language-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=int, default=10, help="the longest clip that it will hear (default: 10)")
    given = parser.parse_args(arguments)
    if given.out.exists():
        raise InputError(f"{given.out} exists already. Name a new folder.")
    from forktune.models.io.assemble import assemble

    given.out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_new(given.out) as draft:
        assemble(given.encoder, given.language_model, given.seconds, draft)
    print(f"Wrote {given.out}. The first run on audio trains its new projector. Start with method sft.")


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
