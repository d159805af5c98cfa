"""Time `rollout.lag: 1` against 0, with a stand-in for a server that takes as long to sample as a step to train.

The stand-in waits and returns random tokens, so it takes no processor from the trainer, as a server on other GPUs.
"""

import argparse
import contextlib
import json
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from benchmarks import reporting
from benchmarks.throughput.ours import config_tree
from benchmarks.throughput.presets import PRESETS, model_for
from benchmarks.throughput.workloads import Reward, Workload, write_rows
from forktune import load_config, run


def _reply(path: str, request: Any, seconds: float) -> Any:
    if path != "/v1/completions":  # the list of models will do for an adapter's loading too
        return {"data": [{"id": "any", "max_model_len": 2**20}]}
    time.sleep(seconds)
    draws, length = random.Random(request["seed"]), request["max_tokens"]
    choice = {"finish_reason": "length", "logprobs": {"token_logprobs": [-10.0] * length}}
    ids = [draws.choices(range(100, 200), k=length) for _ in range(request["n"])]
    return {"choices": [choice | {"index": index, "token_ids": own} for index, own in enumerate(ids)]}


@contextlib.contextmanager
def _stand_in(seconds: float) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            reply = json.dumps(_reply(self.path, request, seconds)).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST

        def log_message(self, *arguments: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def _seconds_a_step(tree: dict[str, Any], folder: Path, lag: int, sampling_seconds: float) -> float:
    """The first step is left out, since it has nothing to overlap with, and the last, which is saved."""
    ends: list[float] = []
    with _stand_in(sampling_seconds) as address:
        overrides = [f"rollout.server={address}", f"rollout.lag={lag}", "rollout.max_sampler_gap=1000"]
        config = load_config(tree, [*overrides, f"output_dir={tempfile.mkdtemp(dir=folder)}"])
        run(config, rewards=[Reward()], on_step=lambda *_: ends.append(time.perf_counter()))
    return (ends[-2] - ends[0]) / (len(ends) - 2)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lag", description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="small")
    parser.add_argument("--steps", type=int, default=6, help="to time in each run (default: 6)")
    given = parser.parse_args()
    workload = Workload("text", "dapo", 20, 3, rows=2 * (given.steps + 2), batch_size=2, samples=4)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tree = config_tree(workload, model_for(given.preset, "text", folder / "model"), write_rows(workload, folder))
        update = _seconds_a_step(tree, folder, lag=0, sampling_seconds=0)
        without, lagged = (_seconds_a_step(tree, folder, lag, sampling_seconds=update) for lag in (0, 1))
    row = {"update seconds": update, "steps a minute": 60 / without, "with a lag": 60 / lagged}
    print(f"\n{reporting.setting()['hardware']}\n\n{reporting.markdown_table([row | {'speed-up': without / lagged}])}")


if __name__ == "__main__":
    main()
