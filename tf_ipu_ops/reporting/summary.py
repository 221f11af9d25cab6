"""A report as a short text."""

from __future__ import annotations

import collections
import re
import textwrap
from typing import Iterable, Mapping, Sequence, TypeVar

from tabulate import tabulate

from tf_ipu_ops.grappler.record import KernelReport, Record
from tf_ipu_ops.reporting.layer_names import Layer, recorded_layers

BOOKKEEPING_OPS = ("Const", "Identity", "IdentityN", "NoOp", "ReadVariableOp")
_VIEW_OPS = ("Reshape", "Squeeze", "ExpandDims")
_PRODUCT = re.compile("Conv|MatMul|Einsum")
_SCOPED_NAME = re.compile(r"([\w.-]+(?:/[\w.-]+)+)(:\d+)?")
_COLUMN_WIDTH = 46
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def text(report: Record, rows: int | None) -> str:
    if report.note:
        return f"{report.title}: unchanged. {report.note}"
    layers = recorded_layers(report)
    kernels = [
        (number, layers_in(kernel, layers), ops_in(kernel), byte_size(kernel.bytes_saved))
        for number, kernel in sorted(enumerate(report.kernels), key=lambda item: -item[1].bytes_saved)
    ]
    numbers = {kernel.node: f"kernel {number}" for number, kernel in enumerate(report.kernels)}

    def place(node: str) -> str:
        return numbers.get(node) or str(layers.get(node, "")) or node.rpartition("/")[2]

    inplace = [
        (variant, len(choices), names(place(c.node) for c in choices), byte_size(sum(c.bytes_saved for c in choices)))
        for variant, choices in _grouped((choice.variant, choice) for choice in report.inplace).items()
    ]
    ops = {node.name: node.op for node in report.original_graph_def.node}
    ops.update(
        (node.attr["frame_name"].s.decode(), "loop") for node in report.original_graph_def.node if node.op == "Enter"
    )

    def shortened(reason: str) -> str:
        return _SCOPED_NAME.sub(lambda match: place(match[1]), reason)

    refusals = {
        **_grouped(((ops.get(r.node, ""), r.reason), r.node) for r in report.declined if not r.variant),
        **_grouped(((r.variant, shortened(r.reason)), r.node) for r in report.declined if r.variant),
    }
    declined = [(what, len(nodes), names(map(place, nodes), 2), reason) for (what, reason), nodes in refusals.items()]
    fallbacks = [(place(fallback.node), fallback.runs, fallback.cause) for fallback in report.fallback_causes]
    narrowed = [
        (
            form,
            len(nodes),
            names((str(layers.get(node, "")) or node for node in nodes), len(nodes) if rows is None else rows),
        )
        for form, nodes in _grouped((form, node) for node, form in report.narrowed.items()).items()
    ]
    sections = (
        headline(report),
        _table(("fell back", "runs", "cause"), fallbacks, rows),
        report.patterns and f"Patterns: {tally(collections.Counter(report.patterns).elements(), None)}",
        _table(("narrowed to", "products", "layers"), narrowed, None) or _nothing_narrowed(report),
        report.unmatched and f"In keep_float32, no layer here matches: {', '.join(report.unmatched)}",
        _table(("kernel", "layers", "ops", "saves"), kernels, rows),
        _table(("in place", "count", "where", "saves"), inplace, rows),
        _table(("declined", "count", "where", "reason"), declined, rows),
        _outlook(report),
    )
    return "\n\n".join(section for section in sections if section)


def headline(report: Record) -> str:
    fused = sum(op not in BOOKKEEPING_OPS for kernel in report.kernels for _, op in kernel.members)
    calls, fallbacks, _ = report.runs()
    fell_back = f"{fallbacks:,} of {counted(calls or 0, 'call')} fell back" if fallbacks else ""
    ran = f" {fell_back or counted(calls, 'call') + ', no fallback'}." if calls else ""
    narrowed = f" {counted(len(report.narrowed), 'product')} narrowed." * (report.precision != "float32")
    return (
        f"{report.title}: {counted(fused, 'op')} in {counted(len(report.kernels), 'kernel')}, "
        f"{len(report.inplace)} in place, {len(report.declined)} declined. The pass took {report.seconds * 1e3:.0f} ms."
        f"{narrowed}{ran}"
    )


def layers_in(kernel: KernelReport, layers: Mapping[str, Layer]) -> str:
    members = {name for name, op in kernel.members if op not in BOOKKEEPING_OPS}
    return span([layer for name, layer in layers.items() if name in members])


def span(layers: Sequence[Layer]) -> str:
    """`a, b, c` or `a to z (26 layers)`, then the same for gradients."""

    def listed(is_gradient: bool) -> str:
        own = list(dict.fromkeys(layer.name for layer in layers if layer.name and layer.is_gradient == is_gradient))
        return ", ".join(own) if len(own) <= 4 else f"{own[0]} to {own[-1]} ({len(own)} layers)"

    forward, backward = listed(False), listed(True)
    return "; ".join(part for part in (forward, backward and f"gradient of {backward}") if part)


def ops_in(kernel: KernelReport) -> str:
    return tally(op for _, op in kernel.members if op not in BOOKKEEPING_OPS)


def tally(items: Iterable[str], most: int | None = 4) -> str:
    """`3 Mul, 2 Tanh, Sum`, with products first, then the commonest, and views last."""
    counts = collections.Counter(items).most_common()
    counts.sort(key=lambda item: (not _PRODUCT.search(item[0]), item[0] in _VIEW_OPS))
    shown = [item if count == 1 else f"{count} {item}" for item, count in counts[:most]]
    return _with_rest(shown, sum(count for _, count in counts[len(shown) :]))


def names(items: Iterable[str | Layer], most: int = 3) -> str:
    """The first few distinct items."""
    distinct = [name for name in dict.fromkeys(map(str, items)) if name]
    return _with_rest(distinct[:most], len(distinct) - most)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def byte_size(count: float) -> str:
    power = sum(count >= 999.5 * 1000**i for i in range(3))
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB')[power]}"


def _with_rest(shown: Sequence[str], rest: int) -> str:
    return ", ".join(shown) + (f" and {rest} more" if rest > 0 else "")


def _grouped(pairs: Iterable[tuple[_Key, _Value]]) -> Mapping[_Key, list[_Value]]:
    """The values for each key, the largest group first."""
    groups = collections.defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def _table(headings: Sequence[str], lines: Sequence[Sequence[object]], rows: int | None) -> str:
    if not lines:
        return ""
    shown = [[textwrap.fill(str(cell), _COLUMN_WIDTH) for cell in line] for line in lines[:rows]]
    rest = f"\n... and {len(lines) - len(shown)} more" if len(shown) < len(lines) else ""
    return tabulate(shown, headings, disable_numparse=True) + rest


def _nothing_narrowed(report: Record) -> str:
    if report.precision == "float32":
        return ""
    causes = "it trains, or no product with a weight" if report.precision == "int8" else "no product"
    return f"Nothing runs in {report.precision}: {causes} that is not excluded would gain on this processor."


def _outlook(report: Record) -> str:
    saving = f"Each call keeps {byte_size(report.bytes_saved)} of results from needing memory of their own."
    if report.packed_bytes:
        saving += f" Packed copies of weights take up to {byte_size(report.packed_bytes)}."
    share = report.stock_share
    if share is None:
        return saving
    limit = f", which limits the gain to about {1 / share:.1f}x" if share >= 0.1 else ""
    outlook = f"{saving}\nAn estimated {share:.0%} of the work stays with TensorFlow's kernels{limit}."
    return f"{outlook}\nNeither holds for the calls that fell back." if report.fallbacks else outlook
