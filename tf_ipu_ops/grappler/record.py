"""What the pass did to one function, as plain data. `reporting/` presents it."""

from __future__ import annotations

import dataclasses
import re
from typing import Callable, NamedTuple

from tensorflow.core.framework import graph_pb2


class Deferred:
    """A text that is written when it is first asked for. A copy or a pickle holds only the text."""

    def __init__(self, source: str | Callable[[], str] = "") -> None:
        self._source = source

    def __str__(self) -> str:
        source = self._source
        self._source = text = source if isinstance(source, str) else source()
        return text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Deferred, (str(self),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Deferred) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


class KernelReport(NamedTuple):
    node: str
    """Its name in the rewritten graph."""
    members: tuple[tuple[str, str], ...]
    """The name and the op of each node that went into it."""
    sources: tuple[str, ...]
    """The LLVM IR of each of its loop nests."""
    phases: int = 1
    """How many times it passes over memory, with its threads meeting in between."""
    bytes_saved: int = 0
    """The bytes of its members' results that never reach memory."""
    packed_bytes: int = 0
    """The bytes of the copies of weights that it keeps from call to call."""
    listing: Deferred = Deferred()

    @property
    def schedule(self) -> str:
        """Its stages, and how they share threads and caches. Empty on the IPU, where Poplar decides that."""
        return str(self.listing)

    @property
    def source(self) -> str:
        return "\n".join(self.sources)


class LoopReport(NamedTuple):
    node: str
    """The name of the op that runs the loop, with all that is nested in it."""
    steps: tuple[tuple[str, str], ...]
    """The name and the op of each kernel and each stock op that it calls."""
    inlined: frozenset[str] = frozenset()
    """The names of those that have become part of the loop's own machine code."""
    source: str = ""
    """The LLVM IR of that code."""


class InplaceChoice(NamedTuple):
    node: str
    variant: str
    target: str = ""
    """The tensor that is overwritten."""
    after: tuple[str, ...] = ()
    """Other readers of the target, which an ordering edge now makes run first."""
    bytes_saved: int = 0


class Refusal(NamedTuple):
    node: str
    reason: str
    variant: str | None = None
    """The in-place variant that was refused, or None if it was fusion."""


class Fallback(NamedTuple):
    node: str
    """The kernel that ran its original ops."""
    cause: str
    """Why it did so the first time. A kernel has one entry for each kind of cause."""
    runs: int


class Runs(NamedTuple):
    calls: int | None = None
    fallbacks: int = 0
    causes: tuple[Fallback, ...] = ()


@dataclasses.dataclass(eq=False, repr=False)
class Record:
    """Sizes that are unknown until the function runs are counted as 32."""

    function: str = ""
    patterns: dict[str, int] = dataclasses.field(default_factory=dict)
    kernels: list[KernelReport] = dataclasses.field(default_factory=list)
    loops: list[LoopReport] = dataclasses.field(default_factory=list)
    inplace: list[InplaceChoice] = dataclasses.field(default_factory=list)
    declined: list[Refusal] = dataclasses.field(default_factory=list)
    precision: str = "float32"
    """The one that was asked for."""
    unmatched: list[str] = dataclasses.field(default_factory=list)
    """The names in `keep_float32` that no layer of this function has."""
    narrowed: dict[str, str] = dataclasses.field(default_factory=dict)
    """The nodes whose products run in fewer bits, each with its form, such as "int8" or "int8 weights"."""
    original_graph_def: graph_pb2.GraphDef = dataclasses.field(default_factory=graph_pb2.GraphDef)
    graph_def: graph_pb2.GraphDef = dataclasses.field(default_factory=graph_pb2.GraphDef)
    """The graph that runs. Constants over 16 KiB are left empty in it."""
    stock_share: float | None = None
    """The estimated share of the original graph's work that stays with TensorFlow's kernels. None on the IPU."""
    seconds: float = 0.0
    note: str = ""
    """Why the pass did not run, if it did not."""
    runs: Callable[[], Runs] = Runs
    """Reads the function's counters, which go on counting."""

    @property
    def calls(self) -> int | None:
        """How often the function has been called. None if no part of it runs on this process's CPU."""
        return self.runs().calls

    @property
    def fallbacks(self) -> int:
        """In how many of those calls a kernel ran its original ops."""
        return self.runs().fallbacks

    @property
    def fallback_causes(self) -> list[Fallback]:
        """The commonest first."""
        return list(self.runs().causes)

    @property
    def title(self) -> str:
        """The function's name as the user wrote it."""
        return re.sub(r"^__(inference|forward|backward)_(.*)_\d+$", r"\2", self.function)

    @property
    def bytes_saved(self) -> int:
        """The bytes, for each call, that fusion keeps out of memory or that in-place choices need not allocate."""
        return sum(kernel.bytes_saved for kernel in self.kernels) + sum(choice.bytes_saved for choice in self.inplace)

    @property
    def packed_bytes(self) -> int:
        """The most that its kernels keep in copies of weights. Those that pack one weight alike share the copy."""
        return sum(kernel.packed_bytes for kernel in self.kernels)
