"""The options of the pass, which are the same wherever it is turned on."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any, Iterable, Mapping, Sequence

from tf_ipu_ops import compat, ops
from tf_ipu_ops.ir.dtypes import PRECISIONS

MANDATORY_PATTERNS = ("ReciprocalGrad", "PowArg0Grad", "PowArg1Grad")
PATTERNS = (*MANDATORY_PATTERNS, "DepthwiseConvolution", "GroupedConvolution")
FUSED_VARIANT = "FusedInplace"
DEFAULT_PRIORITY = 10.0


@dataclasses.dataclass(frozen=True)
class Options:
    fuse: bool = True
    inplace: bool = True
    patterns: frozenset[str] = frozenset(PATTERNS)
    inplace_priorities: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """By variant or by node name. A priority of 0 or less rules a choice out."""
    keras: bool = True
    """Whether Keras's calls are sped up around their steps. The pass does not read it."""
    precision: str = "float32"
    keep_float32: tuple[str, ...] = ()
    """The layers that `precision` leaves alone: shell patterns for any run of a node's scopes."""

    def priority(self, variant: str, default: float, names: Sequence[str]) -> float:
        """The priority of a choice that covers the nodes `names`. A key may be any run of a name's scopes."""
        given = self.inplace_priorities
        by_name = [value for key, value in given.items() if any(f"/{key}/" in f"/{name}/" for name in names)]
        return by_name[-1] if by_name else given.get(variant, default)

    @classmethod
    def parse(cls, caller: str, given: Mapping[str, Any]) -> Options:
        """Checks the keyword arguments that the public function `caller` received."""
        names = [field.name for field in dataclasses.fields(cls)]
        unknown = {name: value for name, value in given.items() if name not in names}
        if unknown:
            raise TypeError(f"{caller} takes the options {', '.join(names)}. Received: {unknown}")
        for name in ("fuse", "inplace", "keras"):
            if not isinstance(given.get(name, True), bool):
                raise TypeError(f"{caller} needs True or False for `{name}`. Received: {given[name]!r}")
        patterns = _patterns(caller, given.get("patterns"))
        priorities = _priorities(caller, given.get("inplace_priorities"))
        fuse, inplace, keras = (given.get(name, True) for name in ("fuse", "inplace", "keras"))
        precision = _precision(caller, given.get("precision", "float32"), fuse)
        return cls(fuse, inplace, patterns, priorities, keras, precision, _layers(caller, given.get("keep_float32")))


PACKAGE_OPS_ONLY = Options(fuse=False, inplace=False, patterns=frozenset())
"""What a function gets if the pass is off: the package's ops fuse with each other, and stock ops are left alone."""


def _patterns(caller: str, given: Mapping[str, bool] | Iterable[str] | None) -> frozenset[str]:
    """A mapping switches single patterns on or off; a list names all that are on."""
    if given is None:
        return frozenset(PATTERNS)
    if isinstance(given, bool):
        given = dict.fromkeys(PATTERNS, given)
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{caller} needs a mapping or a list of names for `patterns`. Received: {given!r}")
    switches = given if isinstance(given, Mapping) else {**dict.fromkeys(PATTERNS, False), **dict.fromkeys(given, True)}
    unknown = [name for name in switches if name not in PATTERNS]
    if unknown:
        raise ValueError(f"{caller} knows the patterns {', '.join(PATTERNS)}. Received: {unknown}")
    missing = [name for name in MANDATORY_PATTERNS if not switches.get(name, True)]
    if missing:
        raise ValueError(f"{caller} cannot switch off a mandatory pattern: {', '.join(missing)}. Received: {given!r}")
    return frozenset(name for name in PATTERNS if switches.get(name, True))


def _precision(caller: str, given: Any, fuse: bool) -> str:
    if not isinstance(given, str) or given not in PRECISIONS:
        raise ValueError(f"{caller} knows the precisions {', '.join(map(repr, PRECISIONS))}. Received: {given!r}")
    if given != "float32" and not fuse:
        raise ValueError(f"{caller} narrows products only in kernels, so precision={given!r} needs fuse=True.")
    if given != "float32" and compat.graphcore():
        raise ValueError(
            f"{caller} has precision={given!r} only for generated CPU code, not in Graphcore's TensorFlow."
        )
    return given


def _layers(caller: str, given: str | Iterable[str] | None) -> tuple[str, ...]:
    names = (
        ()
        if given is None
        else tuple(given)
        if isinstance(given, Iterable) and not isinstance(given, str)
        else (given,)
    )
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{caller} needs a list of layers' names for `keep_float32`. Received: {given!r}")
    return names


def _priorities(caller: str, given: Mapping[str, float] | None) -> dict[str, float]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and isinstance(value, numbers.Real) and value == value for name, value in given.items()
    ):
        raise TypeError(f"{caller} needs a mapping from names to numbers for `inplace_priorities`. Received: {given!r}")
    variants = {FUSED_VARIANT, *(op.inplace.variant for op in ops.TABLE.values() if op.inplace)}
    unknown = [name for name in given if name.endswith("Inplace") and name not in variants]
    if unknown:
        raise ValueError(
            f"{caller} knows no such in-place variant. They are named like ReluInplace, PowLhsInplace and "
            f"{FUSED_VARIANT}. Received: {unknown}"
        )
    return {name: float(value) for name, value in given.items()}
