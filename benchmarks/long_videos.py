"""The peak memory and the time of sampling a video's frames, at one minute and at ten."""

import argparse
import concurrent.futures
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import av
import numpy as np

from benchmarks import reporting
from forktune.data.media import locating
from forktune.data.media.video import load_video

_FPS, _HEIGHT, _WIDTH = 30, 720, 1280
_LOOP_SECONDS = 2  # only so much is encoded, and its packets are then repeated


def _write(path: Path, seconds: int) -> None:
    scene = (
        np.random.default_rng(0).integers(0, 256, (_HEIGHT // 8, _WIDTH // 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    )
    loop = _FPS * _LOOP_SECONDS
    with av.open(path, "w") as container:
        stream: Any = container.add_stream("libx264", _FPS, {"preset": "ultrafast"})
        stream.height, stream.width = _HEIGHT, _WIDTH
        frames = [av.VideoFrame.from_ndarray(np.roll(scene, 4 * number, 1)) for number in range(loop)]
        packets = [packet for frame in [*frames, None] for packet in stream.encode(frame)]
        for number in range(_FPS * seconds):
            encoded = packets[number % loop]
            packet = av.Packet(bytes(encoded))
            packet.stream, packet.time_base, packet.is_keyframe = stream, encoded.time_base, encoded.is_keyframe
            packet.pts = packet.dts = number
            container.mux(packet)


def _measure(path: Path) -> dict[str, Any]:
    file = locating.from_logs(str(path), "video")
    started = time.perf_counter()
    frames = len(load_video(file).frames)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return {"file MiB": path.stat().st_size // 2**20, "frames": frames, "seconds": seconds, "peak MiB": peak}


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.long_videos", description=__doc__).parse_args()
    table = []
    # A process for each task, since a peak never falls.
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as folder:
        for minutes in (1, 10):
            path = Path(folder, f"{minutes}.mp4")
            pool.submit(_write, path, 60 * minutes).result()
            table.append({"minutes": minutes, **pool.submit(_measure, path).result()})
    print(reporting.markdown_table(table))


if __name__ == "__main__":
    main()
