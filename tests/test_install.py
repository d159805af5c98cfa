"""A built wheel and an editable install, beside a project whose modules have the same names as our folders."""

import os
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT, Run, write_text

pytestmark = pytest.mark.slow

THEIR_MODULES = {
    "modules and plain folders": ["data/rows", "models/net", "benchmarks/speed", "losses", "engine"],
    "plain folders": ["data/rows", "models/net", "benchmarks/speed", "losses/dpo", "engine/train"],
    "packages": [f"{name}/__init__" for name in ("data", "models", "benchmarks", "losses", "engine")],
}


def build(hook, project, folder):
    script = f"from hatchling import build; print(build.{hook}({str(folder)!r}))"
    done = subprocess.run([sys.executable, "-c", script], cwd=project, check=True, capture_output=True, text=True)
    return folder / done.stdout.split()[-1]


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_a_zip_and_an_sdist_give_the_clones_wheel(tmp_path):
    of_clone = contents(build("build_wheel", ROOT, tmp_path / "of-clone"))
    assert of_clone["forktune/engine/train.py"] == (ROOT / "engine/train.py").read_bytes()

    with tarfile.open(build("build_sdist", ROOT, tmp_path)) as sdist:
        assert all(member.isfile() for member in sdist)
        sdist.extractall(tmp_path / "sdist", filter="data")
    (project,) = (tmp_path / "sdist").iterdir()
    assert contents(build("build_wheel", project, tmp_path / "of-sdist")) == of_clone

    # pip unpacks a zip's link as a text file that holds its target.
    for link in [*(ROOT / "forktune").iterdir(), *(ROOT / "installed").iterdir()]:
        if link.is_symlink():
            (project / link.relative_to(ROOT)).write_text(str(link.readlink()))
    assert contents(build("build_wheel", project, tmp_path / "of-zip")) == of_clone


@pytest.fixture(
    scope="module",
    params=[pytest.param(hook, marks=pytest.mark.xdist_group(hook)) for hook in ("build_wheel", "build_editable")],
)
def python(request, tmp_path_factory):
    """Install into a new environment that borrows this one's libraries, and return a function that runs it."""
    folder = tmp_path_factory.mktemp("install")
    wheel = build(request.param, ROOT, folder)
    venv.create(folder / "env")
    executable = str(folder / "env/bin/python")
    install = ["install", "--quiet", "--no-deps", "--no-index", str(wheel)]
    subprocess.run([sys.executable, "-m", "pip", "--python", executable, *install], check=True)
    # A folder that a .pth file names is not searched for more of them, so our own editable install stays out of sight.
    write_text(next(folder.glob("env/lib/*/site-packages")) / "libraries.pth", sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def output(*arguments, program="python"):
        cache = {"FORKTUNE_CACHE": os.environ["FORKTUNE_CACHE"]}
        command = [folder / "env/bin" / program, *arguments]
        done = subprocess.run(command, env=environment | cache, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return output


def write_project(kind):
    """Return the names of its modules."""
    for path in THEIR_MODULES[kind]:
        write_text(f"{path}.py", "OWNER = 'theirs'")
    return [path.removesuffix("/__init__").replace("/", ".") for path in THEIR_MODULES[kind]]


@pytest.mark.parametrize("kind", THEIR_MODULES)
def test_a_project_keeps_its_own_modules_before_and_after_importing_ours(python, kind):
    names = write_project(kind)
    imports = [f"import {name}; print({name}.OWNER)" for name in names]
    imports += ["from {} import {} as module; print(module.OWNER)".format(*n.split(".")) for n in names if "." in n]
    ours = "from forktune import load_config; load_config('quickstart')"
    for lines in ([*imports, ours], [ours, *reversed(imports)]):
        assert python("-c", "\n".join(lines)).split() == ["theirs"] * len(imports)


def test_such_a_project_trains_through_forktune(python, configure):
    write_project("modules and plain folders")
    script = f"""
import engine, losses, models.net
import forktune
forktune.run(forktune.load_config({configure()!r}, ["output_dir=out"]))
print(engine.OWNER, losses.OWNER, forktune.losses.dpo.__name__)
"""
    assert python("-c", script).split() == ["theirs", "theirs", "dpo"]
    assert Run("out").summary["steps"] == 2
    assert "quickstart" in python("recipes", program="forktune")
    assert "quickstart" in python("-m", "forktune", "recipes")


def test_the_released_names_are_the_same_objects(python):
    script = """
import engine, forktune, importlib.util, losses
from losses import *
assert all(getattr(engine, name) is getattr(forktune, name) for name in ("InputError", "load_config", "run"))
assert all(getattr(losses, name) is getattr(forktune.losses, name) is globals()[name] for name in losses.__all__)
print(importlib.util.find_spec("data"), importlib.util.find_spec("models"), len(losses.names()))
"""
    assert python("-c", script).split() == ["None", "None", "14"]


def test_the_released_commands_start(python):
    for name in ("train", "check", "evaluate", "generate", "sample", "export", "sweep", "report", "assemble"):
        assert f"python -m engine.{name}" in python("-m", f"engine.{name}", "--help")
    Path("benchmarks").mkdir()
    assert "--workloads" in python("-m", "benchmarks.throughput", "--help")
