"""Each model's step on more cores than this machine has, simulated.

`python -m benchmarks.threads MODEL [--cores N] [--waves N]` lists the waves that lose the most time.
"""

from __future__ import annotations

import collections
import functools
import os
import struct
import textwrap
from typing import NamedTuple
from unittest import mock

import tensorflow as tf
from absl import app, flags
from tabulate import tabulate

from benchmarks import simulation, stopwatch, timing, workloads
from benchmarks.forms import FUNCTION_FORMS, seeded_step
from benchmarks.suite import Ratio, Row, Suite
from tf_ipu_ops.compiler import Program
from tf_ipu_ops.custom_ops.cpu import plans

CORES = (16, 8, 64)
_CALLS = 5


class Step(NamedTuple):
    """Times are in microseconds."""

    serial: float
    """All that is not in a chunk: TensorFlow's ops and executor, allocation, and Python."""
    waves: list[stopwatch.Wave]
    durations: list[float]

    @property
    def milliseconds(self) -> float:
        return (self.serial + sum(self.durations)) / 1e3


def simulate(name: str, cores: int) -> Step:
    """It sets up TensorFlow's threads, and so needs a new process."""
    tf.config.threading.set_intra_op_parallelism_threads(cores)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    function = FUNCTION_FORMS["ours"](seeded_step(name))
    function()
    for thread in os.listdir("/proc/self/task"):  # Otherwise TensorFlow's own ops would not be serial.
        os.sched_setaffinity(int(thread), {max(os.sched_getaffinity(0))})
    calls = [stopwatch.waves_of(function) for _ in range(_CALLS)]
    serial = min(whole - sum(wave.work for wave in waves) for whole, waves in calls)
    by_order = collections.defaultdict(list)
    for _, waves in calls:
        by_order[tuple((wave.plan, wave.schedule, wave.number) for wave in waves)].append(waves)
    waves = [_undisturbed(runs) for runs in zip(*max(by_order.values(), key=len))]
    return Step(serial, waves, list(simulation.durations(waves)))


def _undisturbed(runs: tuple[stopwatch.Wave, ...]) -> stopwatch.Wave:
    """Each chunk at its quickest: one interruption would otherwise hold up all the simulated cores."""
    chunks = [list(map(min, zip(*phase))) for phase in zip(*(run.chunks for run in runs))]
    return runs[0]._replace(gap=min(run.gap for run in runs), chunks=chunks)


@functools.lru_cache(maxsize=None)
def _one_core(name: str) -> float:
    return timing.in_new_process(simulate, name, 1).milliseconds


def measure(name: str, cores: int, seconds: float) -> Row:
    alone, step = _one_core(name), timing.in_new_process(simulate, name, cores)
    return {
        "one core": alone,
        "simulated": step.milliseconds,
        "serial": step.serial / 1e3,
        "efficiency %": 100 * alone / (cores * step.milliseconds),
        "in kernels %": 100 * sum(wave.work for wave in step.waves) / (cores * sum(step.durations)),
    }


def worst_waves(name: str, cores: int, count: int) -> str:
    """A table of the waves by the time that they take beyond an equal share of their work."""
    programs, link = {}, plans.link

    def noting(given: list[Program], **options: bool) -> list[plans.Linked]:
        linked = link(given, **options)
        programs.update({struct.unpack("q", x.attribute[-8:])[0]: program for x, program in zip(linked, given)})
        return linked

    with mock.patch.object(plans, "link", noting):
        step = simulate(name, cores)
    runs = collections.defaultdict(list)
    for wave, duration in zip(step.waves, step.durations):
        runs[wave.plan, wave.schedule, wave.number].append((wave, duration))
    rows = []
    for (plan, schedule, number), own in runs.items():
        wave, work, time = own[0][0], sum(wave.work for wave, _ in own), sum(duration for _, duration in own)
        phases = programs[plan].schedules[schedule].waves[number] if number >= 0 else ()
        origins = dict.fromkeys(block.stage.origin for phase in phases for block in phase.steps)
        chunks = textwrap.shorten(" + ".join(str(len(phase)) for phase in wave.chunks), 30)
        longest = max((time for phase in wave.chunks for time in phase), default=0)
        where = f"{list(programs).index(plan)}.{number}"
        nodes = textwrap.shorten(" ".join(origins), 200) if phases else "(weights)"
        rows.append([time - work / cores, time, work, longest, len(own), wave.members, chunks, where, nodes])
    headings = ["lost", "time", "work", "longest chunk", "runs", "threads", "chunks", "kernel.wave", "nodes"]
    return (
        f"{name} on {cores} simulated cores, in microseconds: {step.milliseconds * 1e3:.0f} a step, of which "
        f"{step.serial:.0f} are outside chunks and {sum(row[0] for row in rows):.0f} are lost in {len(step.waves)} "
        f"waves.\n\n{tabulate(sorted(rows, reverse=True)[:count], headings, floatfmt='.0f', disable_numparse=[6, 7])}"
    )


SUITE = Suite(
    "Milliseconds a step on that many cores: simulated, not measured. Each chunk of the plan for that many threads is "
    f"timed alone, as the quickest of {_CALLS} calls, and "
    "their sharing is replayed, with no limit on the memory's bandwidth. A barrier costs "
    f"{simulation.BARRIER:g} µs. Waking a thread costs its caller {simulation.SIGNAL:g} µs and takes "
    f"{simulation.WAKING:g} µs more. All time outside chunks is `serial`. `efficiency` is against the measured time of "
    "the plan for `one core`. `in kernels` is the share of the cores that work while a wave runs.",
    {f"{name} {cores}": functools.partial(measure, name, cores) for cores in CORES for name in workloads.MODELS},
    ratios=(Ratio("simulated speed-up", ("one core",), "simulated"),),
    groups=tuple(map(str, CORES)),
)

if __name__ == "__main__":
    cores = flags.DEFINE_integer("cores", CORES[0], "How many to simulate.", lower_bound=1)
    count = flags.DEFINE_integer("waves", 20, "How many to list.", lower_bound=1)

    def main(argv: list[str]) -> None:
        if len(argv) != 2 or argv[1] not in workloads.MODELS:
            raise app.UsageError(f"Expected one of {', '.join(workloads.MODELS)}. Received: {argv[1:]}")
        print(worst_waves(argv[1], cores.value, count.value))

    app.run(main)
