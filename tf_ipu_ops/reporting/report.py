"""The pass's record of a function, with the ways to present it."""

from __future__ import annotations

import json
import os
import weakref
from pathlib import Path
from typing import Any

import graphviz

from tf_ipu_ops.grappler import control
from tf_ipu_ops.grappler.record import Record
from tf_ipu_ops.reporting import drawing, summary
from tf_ipu_ops.reporting.layer_names import Layer, recorded_layers

_PICTURE_FORMATS = ("svg", "png", "pdf", "dot")
_handed_out: weakref.WeakValueDictionary[Record, Report] = weakref.WeakValueDictionary()
"""So that a function has the same report each time that it is asked for."""


def reports() -> list[Report]:
    """The reports on the last 64 functions that the pass has seen, oldest first."""
    return [_handed_out.setdefault(record, Report(**vars(record))) for record in control.records()]


class Report(Record):
    """What the pass did to one function."""

    def layers(self) -> dict[str, Layer]:
        """The layer of each node of the original graph, and of each that went into a kernel, in their order."""
        return recorded_layers(self)

    def table(self, rows: int | None = 8) -> str:
        """What `print` shows. Each part is cut to the `rows` that matter most; None keeps all."""
        return summary.text(self, rows)

    __repr__ = table

    def to_dict(self) -> dict[str, Any]:
        """Everything but the two graphs, as lists, dicts, strings and numbers."""
        layers, runs = self.layers(), self.runs()

        def placed(node: str, **fields: Any) -> dict[str, Any]:
            return {"node": node, "layer": str(layers.get(node, "")), **fields}

        return {
            "function": self.title,
            **{name: getattr(self, name) for name in ("note", "seconds", "stock_share", "bytes_saved", "patterns")},
            "packed_bytes": self.packed_bytes,
            "precision": self.precision,
            "narrowed": [placed(node, form=form) for node, form in self.narrowed.items()],
            "calls": runs.calls,
            "fallbacks": runs.fallbacks,
            "fallback_causes": [fallback._asdict() for fallback in runs.causes],
            "kernels": [
                {
                    **{
                        name: getattr(k, name) for name in ("node", "phases", "bytes_saved", "packed_bytes", "schedule")
                    },
                    "members": [placed(name, op=op) for name, op in k.members],
                    "sources": list(k.sources),
                }
                for k in self.kernels
            ],
            "loops": [
                {
                    "node": loop.node,
                    "steps": [placed(name, op=op, inlined=name in loop.inlined) for name, op in loop.steps],
                }
                for loop in self.loops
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
            path: A .svg, .png, .pdf or .dot file to write.
            only: A shell pattern for the layers to draw, such as "block2*".
        """
        picture = drawing.draw(self, only)
        if path is not None:
            kind = Path(path).suffix[1:].lower()
            if kind not in _PICTURE_FORMATS:
                raise ValueError(f"draw needs a file that ends in .{', .'.join(_PICTURE_FORMATS)}. Received: {path!r}")
            Path(path).write_bytes(picture.source.encode() if kind == "dot" else picture.pipe(kind))
        return picture
