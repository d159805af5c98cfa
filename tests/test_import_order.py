"""Each folder, and each file beside folders, imports only those before it."""

import ast

import pytest

from tests.support import ROOT

# What stands in one string may import its neighbours, since those are all plain files.
ORDER = {
    "losses": ["*"],
    "data": [
        "batching call_formats column_names column_values errors example fork limits log progress randomness "
        "report split_groups storage workers",
        *("cache", "media", "row", "sources", "rendering", "formats"),
        "call_parser loader prepared response_parser row_file rows shared_vocabulary",
    ],
    "models": [
        "attempt device families mesh options untrained",
        *("files", "patches", "attention", "towers", "adapters", "scoring"),
        "loaded_model placement start_weights",
        *("io", "sampling", "self_check"),
        "build row_scorer",
    ],
    "engine": [
        "console errors event_loop interruptions openai_client",
        "recipes",
        *("config", "metrics", "distributed", "store", "inputs", "rewards", "rollouts", "methods", "evaluation"),
        *("reports", "loading", "trainer", "api __init__", "commands"),
        "assemble chat check cli compare evaluate export generate report sample sweep train",
    ],
}
# A part of the migration counts as a file of the folder whose records it reads.
MIGRATION = {
    "answers": "engine.store",
    "best_step": "engine.store",
    "fingerprints": "models.files",
    "records": "engine.store",
    "rows": "engine.inputs",
}
LEVELS = [(package, names.split()) for package, order in ORDER.items() for names in order]


def level_of(module):
    package, name, *_ = *module.split("."), "__init__"
    if package == "migration":
        return level_of(MIGRATION[name])
    (level,) = (n for n, (own, names) in enumerate(LEVELS) if own == package and (name in names or "*" in names))
    return level


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                path = ROOT.joinpath(*node.module.split("."), alias.name)
                is_module = path.is_dir() or path.with_suffix(".py").exists()
                yield f"{node.module}.{alias.name}" if is_module else node.module


@pytest.mark.parametrize("folder", [*ORDER, "forktune/migration"])
def test_imports_run_one_way(folder):
    upward = []
    for file in (ROOT / folder).rglob("*.py"):
        own = ".".join(file.relative_to(ROOT).with_suffix("").parts).removeprefix("forktune.")
        for module in imported_by(file):
            assert module.partition(".")[0] not in ("trl", "benchmarks", "tests"), own
            other = module.removeprefix("forktune.")
            if other not in (module, "loss_keywords") and level_of(other) > level_of(own):
                upward.append(f"{own} imports {other}")
            assert not other.startswith("losses") or own.startswith(("losses", "engine")), own
    assert upward == []
