"""The suite's own guard: a failure of the pass fails the test in which it happens."""

from __future__ import annotations

from pathlib import Path


def test_a_warning_from_the_pass_thread_fails_the_test(pytester):
    pytester.makeconftest(Path(__file__).with_name("conftest.py").read_text())
    pytester.makepyfile("""
        import threading, warnings, pytest

        class PassFailedWarning(UserWarning): ...

        def fail_on_another_thread():
            thread = threading.Thread(target=warnings.warn, args=("broken", PassFailedWarning))
            thread.start()
            thread.join()

        def test_unexpected():
            fail_on_another_thread()

        def test_unexpected_again():
            fail_on_another_thread()

        def test_expected():
            with pytest.warns(PassFailedWarning):
                fail_on_another_thread()
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1, failed=2)
