"""Time sampling alone, beside servers that you have started with the same model in the same precision.

The work is that of the `rollouts-full` workload. The sides take turns, and each turn has new prompts.
"""

import argparse
import dataclasses
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from benchmarks import reporting
from benchmarks.throughput.ours import config_tree, ending_as_in
from benchmarks.throughput.presets import PRESETS, model_for
from benchmarks.throughput.work import usual_dtype
from benchmarks.throughput.workloads import MORE, Reward, Workload, write_rows
from forktune import load_config
from forktune.data.fork import Fork
from forktune.engine.loading.components import build_sampler
from forktune.engine.loading.user_code import FromPython
from forktune.engine.openai_client import headers_without_account
from forktune.engine.trainer.start import Start
from forktune.models.options import ALL_OPTIMIZATIONS
from forktune.models.sampling.interface import Request, Sampler, SamplingParams
from forktune.models.scoring.plan import Distribution

Prompts = list[list[int]]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.sampling", description=__doc__)
    parser.add_argument("--servers", nargs="*", default=[], metavar="NAME=URL", help="of vLLM or llama.cpp")
    parser.add_argument("--preset", choices=PRESETS, default="small")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default=usual_dtype())
    parser.add_argument("--runs", type=int, default=3, help="turns to take the median of, after a first (default: 3)")
    parser.add_argument("--out", type=Path, default=Path("runs/sampling"), help="default: runs/sampling")
    return parser.parse_args()


def _load(workload: Workload, preset: str, folder: Path) -> tuple[Sampler, Prompts]:
    """Return the sampler of a LoRA run, and the ids of its rows."""
    tree = config_tree(workload, model_for(preset, workload.model, folder / "model"), write_rows(workload, folder))
    config = load_config(tree | {"output_dir": str(folder / "run")})
    start = Start(config)
    code = start.check_and_load_code(FromPython([Reward()]))
    inputs, _ = start.read_inputs(code)
    models = start.load_models(inputs, code, None, ALL_OPTIMIZATIONS)
    with ending_as_in(workload):
        return build_sampler(config.rollout, models, folder), [list(row.prompt_ids) for row in inputs.train]


def _by_forktune(sampler: Sampler, workload: Workload, prompts: Prompts) -> int:
    sampler.note_new_weights()  # so each turn pays for adding LoRA's update in, as a step does
    requests = [Request(Fork(ids, []), workload.samples, (number,)) for number, ids in enumerate(prompts)]
    groups = sampler.sample(requests, SamplingParams(workload.new_tokens, Distribution()))
    return sum(len(completion.ids) for group in groups for completion in group)


def _by_server(url: str, workload: Workload, prompts: Prompts) -> int:
    """A server has the easier job: it has no adapter, and gives neither log-probs nor entropies."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", default_headers=headers_without_account("none"))
    model = client.models.list().data[0].id
    settings = {"n": workload.samples, "max_tokens": workload.new_tokens, "temperature": 1.0, "top_p": 1.0}
    whole_distribution = {"top_k": 0, "min_p": 0.0, "ignore_eos": True}

    def samples(ids: list[int]) -> int:
        choices = client.completions.create(model=model, prompt=ids, **settings, extra_body=whole_distribution).choices
        return sum(choice.finish_reason == "length" for choice in choices)

    with ThreadPoolExecutor(len(prompts)) as pool:
        return workload.new_tokens * sum(pool.map(samples, prompts))


def main() -> None:
    given = _arguments()
    step = MORE["rollouts-full"]
    workload = dataclasses.replace(step, rows=step.rows * (1 + given.runs), dtype=given.dtype)
    with tempfile.TemporaryDirectory() as folder:
        sampler, prompts = _load(workload, given.preset, Path(folder))
        sides: dict[str, Callable[[Prompts], int]] = {"forktune": functools.partial(_by_forktune, sampler, workload)}
        for name, _, url in (server.partition("=") for server in given.servers):
            sides[name] = functools.partial(_by_server, url, workload)

        tokens = step.rows * step.samples * step.new_tokens
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for start in range(0, len(prompts), step.rows):
            for name, sample in sides.items():
                started = time.perf_counter()
                if (sampled := sample(prompts[start : start + step.rows])) != tokens:
                    raise ValueError(f"{name} sampled {sampled} tokens in full-length samples, and not {tokens}.")
                seconds[name].append(time.perf_counter() - started)
                print(f"{name}: {seconds[name][-1]:.1f} s", flush=True)

    medians = {name: statistics.median(own[1:]) for name, own in seconds.items()}
    table = [
        {"sampler": name, "first seconds": seconds[name][0], "seconds": median, "tokens/s": round(tokens / median)}
        | {"our speed-up": median / medians["forktune"]}
        for name, median in medians.items()
    ]
    reporting.write_json(given.out / f"{given.preset}-{given.dtype}.json", {"seconds": seconds})
    print(f"\n{reporting.hardware()}\n\n{reporting.markdown_table(table)}")


if __name__ == "__main__":
    main()
