"""What the pass did to one function."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import graphviz
from tensorflow.core.framework import graph_pb2

from tf_ipu_ops.reporting import drawing, summary
from tf_ipu_ops.reporting.layer_names import Layer, layers_of

_PICTURE_FORMATS = ("svg", "png", "pdf", "dot")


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

    @property
    def source(self) -> str:
        return "\n".join(self.sources)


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


@dataclasses.dataclass(repr=False)
class Report:
    """Sizes that are unknown until the function runs are counted as 32."""

    function: str = ""
    patterns: dict[str, int] = dataclasses.field(default_factory=dict)
    kernels: list[KernelReport] = dataclasses.field(default_factory=list)
    inplace: list[InplaceChoice] = dataclasses.field(default_factory=list)
    declined: list[Refusal] = dataclasses.field(default_factory=list)
    original_graph_def: graph_pb2.GraphDef = dataclasses.field(default_factory=graph_pb2.GraphDef)
    graph_def: graph_pb2.GraphDef = dataclasses.field(default_factory=graph_pb2.GraphDef)
    """The graph that runs. Constants over 16 KiB are left empty in it."""
    stock_share: float | None = None
    """The estimated share of the original graph's work that stays with TensorFlow's kernels. None on the IPU."""
    seconds: float = 0.0
    note: str = ""
    """Why the pass did not run, if it did not."""

    @property
    def title(self) -> str:
        """The function's name as the user wrote it."""
        return re.sub(r"^__(inference|forward|backward)_(.*)_\d+$", r"\2", self.function)

    @property
    def bytes_saved(self) -> int:
        """The bytes, for each call, that fusion keeps out of memory or that in-place choices need not allocate."""
        return sum(kernel.bytes_saved for kernel in self.kernels) + sum(choice.bytes_saved for choice in self.inplace)

    def layers(self) -> dict[str, Layer]:
        """The layer of each node of the original graph, and of each that went into a kernel, in their order."""
        members = dict.fromkeys(name for kernel in self.kernels for name, _ in kernel.members)
        names = []
        for node in self.original_graph_def.node:
            scope = node.name.rpartition("/")[0]  # A package op goes by the name of its scope.
            names += [scope, node.name] if scope in members else [node.name]
        return layers_of(dict.fromkeys((*names, *members)))

    def table(self, rows: int | None = 8) -> str:
        """What `print` shows. Each part is cut to the `rows` that matter most; None keeps all."""
        return summary.text(self, rows)

    __repr__ = table

    def to_dict(self) -> dict[str, Any]:
        """Everything but the two graphs, as lists, dicts, strings and numbers."""
        layers = self.layers()

        def placed(node: str, **fields: Any) -> dict[str, Any]:
            return {"node": node, "layer": str(layers.get(node, "")), **fields}

        return {
            "function": self.title,
            **{name: getattr(self, name) for name in ("note", "seconds", "stock_share", "bytes_saved", "patterns")},
            "kernels": [
                {**k._asdict(), "members": [placed(name, op=op) for name, op in k.members], "sources": list(k.sources)}
                for k in self.kernels
            ],
            "inplace": [placed(**{**choice._asdict(), "after": list(choice.after)}) for choice in self.inplace],
            "declined": [placed(**refusal._asdict()) for refusal in self.declined],
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def draw(self, path: str | os.PathLike[str] | None = None, only: str = "*") -> graphviz.Digraph:
        """The graph before and after, side by side, which a notebook displays.

        A small graph has a box for each op, and a large one for each layer.

        Args:
            path: A .svg, .png, .pdf or .dot file to write. All but .dot need Graphviz's `dot` program.
            only: A shell pattern for the layers to draw, such as "block2*".
        """
        picture = drawing.draw(self, only)
        if path is not None:
            kind = Path(path).suffix[1:].lower()
            if kind not in _PICTURE_FORMATS:
                raise ValueError(f"draw needs a file that ends in .{', .'.join(_PICTURE_FORMATS)}. Received: {path!r}")
            Path(path).write_bytes(picture.source.encode() if kind == "dot" else picture.pipe(kind))
        return picture
