"""Usage: python -m tf_ipu_ops COMMAND [FLAGS]

  doctor                  Say which back end will run and why, and test it.
  build                   Build the native libraries now rather than on first use.
  explain MODEL           Say what the pass does to a .keras file or a SavedModel folder.
  run SCRIPT [ARGS...]    Run a script with the pass on, and sum up what it did.

COMMAND --help lists a command's flags.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any, Callable, Sequence

from absl import flags

# Nothing here may import TensorFlow: `run` leaves that to the script, and `doctor` must survive a broken one.
from tf_ipu_ops import installation
from tf_ipu_ops.ir.dtypes import PRECISIONS
from tf_ipu_ops.running import launch


class _UsageError(Exception):
    pass


class _Flags(flags.FlagValues):
    """One command's flags."""

    def define_pass_options(self) -> None:
        flags.DEFINE_bool("fuse", True, "Fuse ops into kernels.", flag_values=self)
        flags.DEFINE_bool("inplace", True, "Let kernels overwrite their inputs.", flag_values=self)
        flags.DEFINE_enum("precision", "float32", PRECISIONS, "The arithmetic of large products.", flag_values=self)
        flags.DEFINE_list("keep_float32", [], "Layers that --precision leaves alone.", flag_values=self)

    def pass_options(self) -> dict[str, Any]:
        if self.precision != "float32" and not self.fuse:
            raise _UsageError(
                f"--precision={self.precision} narrows products only in kernels, which --nofuse rules out."
            )
        return {name: getattr(self, name) for name in ("fuse", "inplace", "precision", "keep_float32")}

    def parse(self, argv: Sequence[str], operand: str = "") -> list[str]:
        """The operands in `argv`, whose first word is the command. They must be one `operand`, or else none."""
        flags.DEFINE_bool("help", False, "Show this text.", flag_values=self, short_name="h")
        try:
            _, *operands = self(list(argv))
        except flags.Error as error:
            raise _UsageError(error) from None
        if self.help:
            print(f"Usage: python -m tf_ipu_ops {argv[0]} [FLAGS] {operand}\n{self.get_help().partition(':')[2]}")
            raise SystemExit(0)
        if len(operands) != bool(operand) and not (operands and operand.endswith("...]")):
            raise _UsageError(f"Expected {operand or 'no arguments'}. Received: {operands}")
        return operands


def _import_tensorflow() -> None:
    try:
        installation.import_tensorflow()
    except ImportError as error:
        raise SystemExit(str(error)) from None


def run_doctor(argv: Sequence[str]) -> int:
    _Flags().parse(argv)
    problem = installation.problem()
    if problem:  # Importing a mixture of TensorFlows can end the process.
        print(f"TensorFlow  FAULT  {problem}")
        return 1
    from tf_ipu_ops import doctor

    findings, healthy = doctor.examine()
    print(findings)
    return 0 if healthy else 1


def build(argv: Sequence[str]) -> int:
    given = _Flags()
    flags.DEFINE_bool("poplar", False, "Fail if the Poplar library cannot be built.", flag_values=given)
    given.parse(argv)
    _import_tensorflow()
    from tf_ipu_ops import compat, doctor
    from tf_ipu_ops.custom_ops.poplar import build as poplar_build

    try:
        print(f"CPU: {doctor.check_cpu()}")
        if given.poplar or compat.graphcore() or poplar_build.sdk_enabled():
            print(f"IPU: {poplar_build.library_path()}")
        else:
            print("IPU: nothing to build, as no Poplar SDK is enabled.")
    except (doctor.Fault, poplar_build.SdkError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def explain_model(argv: Sequence[str]) -> int:
    _import_tensorflow()
    from tf_ipu_ops import layers  # noqa: F401  A .keras file may name them.
    from tf_ipu_ops.grappler.options import Options
    from tf_ipu_ops.reporting import race, summary
    from tf_ipu_ops.reporting.explain import UNKNOWN_SIZE, as_call, explain_call

    given = _Flags()
    given.define_pass_options()
    flags.DEFINE_integer("batch", UNKNOWN_SIZE, "The batch size to time, if it is open.", 1, flag_values=given)
    flags.DEFINE_bool("all", False, "Print every row of the tables.", flag_values=given)
    flags.DEFINE_integer("source", None, "Print the generated code of this kernel instead.", 0, flag_values=given)
    flags.DEFINE_integer("schedule", None, "Print this kernel's stages and schedule instead.", 0, flag_values=given)
    flags.DEFINE_string("json", None, "Write the report to this file.", flag_values=given)
    flags.DEFINE_string("draw", None, "Draw to this .svg, .png, .pdf or .dot file.", flag_values=given)
    flags.DEFINE_string("only", "*", "Draw only the layers that match this shell pattern.", flag_values=given)
    flags.DEFINE_bool("time", False, "Time it as stock, under XLA and with the pass.", flag_values=given)
    flags.DEFINE_float("seconds", 3, "How long to spend on timing.", 0, flag_values=given)
    flags.DEFINE_string("inputs", None, "An .npz file of real inputs for --time.", flag_values=given)
    (path,) = given.parse(argv, "MODEL")
    if given.inputs and not given.time:
        raise _UsageError("--inputs is for --time.")
    try:
        call = as_call(path)
        real = given.inputs and race.stored_inputs(call, given.inputs)
        report = explain_call(call, Options.parse("explain", given.pass_options()))
        wanted = {name: getattr(given, name) for name in ("schedule", "source") if given[name].present}
        for name, number in wanted.items():
            if number >= len(report.kernels):
                raise ValueError(f"--{name}={number}, but it has {summary.counted(len(report.kernels), 'kernel')}.")
            print(getattr(report.kernels[number], name))
        if not wanted:
            print(report.table(None) if given.all else report)
        if given.json:
            Path(given.json).write_text(report.to_json())
        if given.draw:
            report.draw(given.draw, given.only)
        if given.time:
            inputs = real or call.examples(given.batch)
            print(f"\n{race.race(call, inputs, given.pass_options(), given.seconds, are_real=bool(real))}")
    except (OSError, ValueError) as error:
        raise _UsageError(error) from None
    return 0


def run(argv: Sequence[str]) -> int:
    given = _Flags()
    given.define_pass_options()
    flags.DEFINE_bool(
        "keras", True, "Speed up Keras's fit, evaluate and predict around their steps.", flag_values=given
    )
    flags.DEFINE_bool("reports", False, "Print each function's whole report, not one line.", flag_values=given)
    given.set_gnu_getopt(False)  # What follows the script is the script's.
    script, *arguments = given.parse(argv, "SCRIPT [ARGS...]")
    if not os.path.isfile(script):
        raise _UsageError(f"There is no script at {script}.")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise _UsageError("It reaches the script through PYTHONPATH and `site`, which -E, -I and -S switch off.")
    launch.become([script, *arguments], {**given.pass_options(), "keras": given.keras}, whole_reports=given.reports)


_COMMANDS: dict[str, Callable[[Sequence[str]], int]] = {
    "doctor": run_doctor,
    "build": build,
    "explain": explain_model,
    "run": run,
}


def main(argv: Sequence[str]) -> int:
    """Runs the command that `argv` starts with, and returns the exit status."""
    if not argv or argv[0] not in _COMMANDS:
        wants_help = list(argv) in (["--help"], ["-h"], ["help"])
        print(__doc__, file=sys.stdout if wants_help else sys.stderr)
        return 0 if wants_help else 2
    try:
        return _COMMANDS[argv[0]](argv)
    except _UsageError as error:
        print(f"{argv[0]}: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
