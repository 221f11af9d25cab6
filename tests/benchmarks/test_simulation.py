from __future__ import annotations

import pytest
import tensorflow as tf

from benchmarks import simulation, stopwatch
from benchmarks.simulation import BARRIER, SIGNAL, SPINNING, WAKING
from tests.grappler.harness import Optimized


def wave(chunks, threads=2, number=0, gap=0.0, scratch=0):
    return stopwatch.Wave(0, 0, number, threads, scratch, gap, chunks)


def last(*waves):
    return list(simulation.durations(waves))[-1]


def test_short_phases_take_turns_and_long_ones_are_spread():
    queues = simulation.dealt([[1, 2], [3, 4], [5, 6, 7, 8]], 3)
    assert list(map(list, queues)) == [[1, 4, 5], [2, 6], [3, 7, 8]]


def test_a_wave_without_a_team_is_serial():
    assert last(wave([[100, 200], [300]], threads=1)) == 600


@pytest.mark.parametrize(
    ("number", "gap", "delay"), [(1, 0, 0), (0, 0, SIGNAL + WAKING), (1, 2 * SPINNING, SIGNAL + WAKING)]
)
def test_a_helper_is_woken_for_each_kernel_and_after_a_long_wait(number, gap, delay):
    assert last(wave([[100, 100]]), wave([[100, 100]], number=number, gap=gap)) == 100 + delay + BARRIER


def test_the_caller_does_not_wait_for_a_helper_that_has_not_started():
    assert last(wave([[1, 1]])) == SIGNAL + 2 + BARRIER


def test_an_idle_thread_steals_from_the_back():
    assert last(wave([[100, 100]]), wave([[10, 10, 10, 100, 50, 90]], number=1)) == 150 + BARRIER


def test_scratch_counts_only_the_threads_that_can_take_part():
    assert stopwatch.scratch_bytes([wave([[1]], 4, scratch=100), wave([[1, 1, 1]], 4, scratch=10)]) == 120


def test_the_stopwatch_sees_a_kernels_chunks():
    function, x = Optimized(lambda x: tf.tanh(x) * x), tf.ones((1000, 1000))
    function(x)
    whole, (only,) = stopwatch.waves_of(lambda: function(x))
    assert (only.schedule, only.number) == (0, 0)
    assert 0 < only.work < whole
    assert stopwatch.waves_of(lambda: None)[1] == []
