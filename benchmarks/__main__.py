"""Usage: python -m benchmarks SUITE... [--only CASE,...] [--seconds S]

SUITE is the name of a module here that defines one, such as models, or all. Those in HUB_SUITES are
not among all: they run in the environment that `make bench` sets up for them.
Results accumulate in a JSON file. `python -m benchmarks docs` writes them into the pages under docs/.
"""

from __future__ import annotations

import gc
import importlib
import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

from absl import app, flags

from benchmarks import publish
from benchmarks.suite import Suite, figure, matches

SUITES = (
    *("kernels", "models", "calls", "fit", "predict", "memory", "first_call"),
    *("new_batch", "fallback", "pass_time", "sweep", "burgers", "ops"),
    *("training", "loops", "small_loops", "threads", "thread_memory", "open_sizes"),
)
HUB_SUITES = ("inference", "pretrained", "architectures", "precision", "int8_inference")
ROOT = Path(__file__).parents[1]

ONLY = flags.DEFINE_string("only", "", "Run the cases that have all the words of one choice: 'mlp,gelu 16M'.")
SECONDS = flags.DEFINE_float("seconds", None, "Time to spend on each case. Each suite has a default.", lower_bound=0)
RESULTS = flags.DEFINE_string("results", str(ROOT / "build" / "benchmarks.json"), "Where results accumulate.")


def main(argv: list[str]) -> None:
    names = [name for word in argv[1:] for name in (SUITES if word == "all" else [word])]
    if not names or not set(names) <= {*SUITES, *HUB_SUITES, "docs"}:
        raise app.UsageError(f"Expected some of {', '.join(SUITES + HUB_SUITES)}, all or docs. Received: {argv[1:]}")
    for name in names:
        if name == "docs":
            write_docs(ROOT / "docs")
        else:
            run(name)


def run(name: str) -> None:
    suite, rows = _suite(name), {}
    print(f"\n## {name}\n\n{suite.caption}\n", flush=True)
    for case, measure in suite.cases.items():
        if matches(case, ONLY.value):
            rows[case] = measure(suite.seconds if SECONDS.value is None else SECONDS.value)
            print(
                f"{case}:", ", ".join(f"{column} {figure(value)}" for column, value in rows[case].items()), flush=True
            )
            _save(name, case, rows[case])
            gc.collect()
    print(f"\n{suite.table(rows)}" if rows else "No case was selected, or the suite's optional package is missing.")


def write_docs(folder: Path) -> None:
    results = _load()
    if not results:
        raise app.UsageError(f"{RESULTS.value} holds no results yet. Run a suite first.")
    sections = {"machine": results.pop("machine")}
    for name, rows in results.items():
        suite = _suite(name)
        table = suite.table({case: rows[case] for case in suite.cases if case in rows}, suite.publishes_rows)
        sections[name] = f"{suite.caption}\n\n{table}"
    if "models" in results:
        publish.chart(results["models"], folder / "performance.png")
    for page in folder.glob("*.md"):
        page.write_text(publish.fill(page.read_text(), sections))


def _suite(name: str) -> Suite:
    return importlib.import_module(f"benchmarks.{name}").SUITE


def _load() -> dict:
    path = Path(RESULTS.value)
    return json.loads(path.read_text()) if path.exists() else {}


def _save(name: str, case: str, row: dict[str, float]) -> None:
    results = _load()
    if name not in HUB_SUITES or "machine" not in results:  # Those run on an older Keras.
        results["machine"] = _machine()
    results.setdefault(name, {})[case] = row
    Path(RESULTS.value).parent.mkdir(parents=True, exist_ok=True)
    Path(RESULTS.value).write_text(json.dumps(results, indent=1))


def _machine() -> str:
    from tf_ipu_ops.compiler import target

    host = target.host()
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("tensorflow", "keras", "llvmlite"))
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of {model[0]} ({host.cpu}, {host.vector_bytes * 8}-bit "
        f"vectors), with Python {platform.python_version()}, {versions}."
    )


if __name__ == "__main__":
    app.run(main)
