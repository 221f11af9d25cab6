"""No hang, crash or leak. Each case has a process of its own, with a time limit."""

from __future__ import annotations

import pytest

from tests import scenarios
from tf_ipu_ops.custom_ops.cpu import runtime

pytestmark = pytest.mark.skipif(not runtime.available(), reason="The CPU back end is off.")


@pytest.mark.parametrize(
    "names",
    [
        "concurrent_first_calls,data_pipelines,python_functions,lite_conversion",
        "interrupts,finalizers,broken_warnings,rehearsals,held_interpreter",
        "forks",
        "exit_with_work_in_flight",
        "many_steps,many_retraces",
    ],
)
def test_process_survives(names):
    scenarios.run(names)
