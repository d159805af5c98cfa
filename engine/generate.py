"""Show what any model answers, or a run's starting and tuned models, side by side."""

import json
import sys
from pathlib import Path

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.data.storage import atomic, numbered
from forktune.engine import console
from forktune.engine.commands import parsing
from forktune.engine.store.opening import explaining_damage, make_ready, open_any, require_episode_code

_READS = (
    "seed", "data.columns", "data.prompt", "data.system", "data.map", "data.ignore", "data.max_pixels",
    "data.video", "data.media_root", "data.on_bad_row", "model.name", "model.dtype", "model.quantize",
    "train.batch_size", "train.micro_batch_tokens", "train.shard", "tools", "environment", "model.processor.language",
)  # fmt: skip
_MEDIA = ("image", "audio", "video")
_SHOWN_ROWS = 10


def main(arguments: parsing.Arguments = None) -> None:
    parser = parsing.parser("generate", __doc__, takes="model")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", metavar="TEXT")
    source.add_argument("--data", metavar="FILE", help="answer every prompt in a file of any form that training reads")
    for kind in _MEDIA:
        parser.add_argument(f"--{kind}", metavar="FILE", action="append", default=[], help="may be repeated")
    parser.add_argument("--max-new-tokens", metavar="N", type=parsing.positive(int), default=128, help="default: 128")
    parser.add_argument("--temperature", type=parsing.positive(float), help="sample; default: the likeliest tokens")
    parser.add_argument("--tuned-only", action="store_true", help="leave out the starting model")
    parser.add_argument("--out", metavar="FILE", type=Path, help="a new JSONL file; with --data, RUN/generations.jsonl")
    parsing.add_trust_code(parser)
    given = parser.parse_intermixed_args(arguments)
    media = {f"{kind}s": getattr(given, kind) for kind in _MEDIA}
    if given.data and any(media.values()):
        raise InputError("--image, --audio and --video go with --prompt. With --data, put the media in its rows.")
    if given.prompt is None and not (given.data or any(media.values())):
        raise InputError("There is nothing to answer. Give --prompt TEXT or --data FILE.")
    if given.out and given.out.exists():
        raise InputError(f"{given.out} exists already. Name a new file.")
    saved, config = open_any(given.model, given.overrides, _READS)
    if saved is None and config.spec.head == "reward":
        raise InputError(f"{given.model} is a reward model, which writes nothing. Use `forktune evaluate`.")
    if given.tuned_only and config.spec.head == "reward":
        raise InputError("--tuned-only: a reward model writes nothing, and scores the starting model's answers.")
    require_episode_code(saved, given.overrides)
    # Of the run's own Python files, only its tools and environment run here, and data.map on a file's rows.
    not_run = [
        "loss",
        "teacher",
        "rewards",
        "eval_rewards",
        "data.train",
        "data.eval",
        *([] if given.data else ["data"]),
    ]
    make_ready(saved, config, given.trust_code, [*not_run, *given.overrides])
    from forktune.engine.commands.generation import compare_answers, read_prompts
    from forktune.engine.commands.model_or_run import ModelOrRun

    with explaining_damage(saved):
        run = ModelOrRun(saved, config, max_length=None)
        rows = read_prompts(run, given.data or {"prompt": given.prompt or "", **media})
        records = compare_answers(run, rows, given.max_new_tokens, given.temperature, given.tuned_only)
    shown = [key for key in ("prompt", "start", "tuned", "answer", "reward") if key in records[0]]
    table = [record | {"prompt": record["prompt"] or record["place"]} for record in records[:_SHOWN_ROWS]]
    console.print_table(shown, [[row[key] for key in shown] for row in table], lines=True)
    if (given.out or given.data) and run.processes.is_main:
        place = Path() if saved is None else saved.folder.path
        out = given.out or next(one for one in numbered(place / "generations.jsonl") if not one.exists())
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic(out) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        log.info(f"Wrote all {len(records)} row(s) to {out}.")


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
