"""examples/slurm.sh, with shell scripts in place of SLURM's commands."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, write_text

# This step asks for the warning itself, and then takes a while to save.
WARNED = """
trap 'sleep 0.2; echo saved >> log; exit {}' TERM
echo $$ > step; kill -USR1 $PPID
while :; do sleep 0.05; done"""


@pytest.mark.parametrize(
    ("step", "status", "log"),
    [
        ("exit 0", 0, []),
        ("exit 1", 1, []),
        (WARNED.format(143), 143, ["saved", "requeue 7"]),
        (WARNED.format(0), 0, ["saved"]),
    ],
    ids=["finished", "a node died", "out of time", "finished within the warning"],
)
def test_it_requeues_only_an_unfinished_run_at_the_time_limit_and_only_after_its_save(step, status, log):
    commands = {
        "srun": f'echo "$@" > arguments; sleep 0.1; {step}',
        "scancel": "kill -TERM $(cat step)",
        "scontrol": 'if [ "$1" = show ]; then echo node1; else echo "$@" >> log; fi',
    }
    for name, script in commands.items():
        Path(write_text(f"bin/{name}", f"#!/bin/bash\n{script}\n")).chmod(0o755)
    write_text("log", "")
    variables = os.environ | {"PATH": f"bin:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "8"}
    done = subprocess.run(["bash", ROOT / "examples/slurm.sh", "my.yaml", "seed=1"], env=variables, timeout=60)
    assert (done.returncode, Path("log").read_text().splitlines()) == (status, log)
    assert Path("arguments").read_text().endswith("node1:29500 -m forktune train my.yaml seed=1\n")
