"""Matrix products, and the rule that leaves the large ones to oneDNN."""

from __future__ import annotations

import string

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, broadcastable, equal, require, rule
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.products import CACHED_ELEMENTS, einsum
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_MOST_WEIGHT_ELEMENTS = 1 << 22
_MOST_MULTIPLICATIONS = 1 << 28
_FEWEST_ROWS = 16
_MOST_GRADIENT_ROWS = 512


def require_gain(dtype: str, rows: Dim, weight: Dim, is_weight_gradient: bool) -> None:
    """The cost rule for a product of `rows` rows with a matrix of `weight` elements, or for that matrix's gradient.

    A weight that stays in cache always gains. A larger one runs about as fast as in oneDNN, and gains
    only from its neighbours, so it is taken while the product is short enough for those to matter.
    """
    require(dtype in ("float32", "float64"), f"products of {dtype} have no generated code")
    count, elements = sizes.estimate(rows), sizes.estimate(weight)
    if elements <= CACHED_ELEMENTS:
        return
    subject = f"its weight of {elements:,} elements overflows the cache"
    require(
        elements <= _MOST_WEIGHT_ELEMENTS and count * elements <= _MOST_MULTIPLICATIONS,
        f"{subject}, and a product this large is as fast in oneDNN",
    )
    if is_weight_gradient:
        few = isinstance(rows, int) and rows <= _MOST_GRADIENT_ROWS
        require(few, f"{subject}, and oneDNN is faster at summing over more than {_MOST_GRADIENT_ROWS} rows")
    else:
        require(count >= _FEWEST_ROWS, f"{subject}, and packing it does not pay for {count} rows")


def _product(b: Lowering, equation: str, x: View, y: View) -> View:
    *terms, kept = equation.replace("->", ",").split(",")
    left, right = ({i: n for i, n in zip(term, v.shape) if n != 1} for term, v in zip(terms, (x, y)))
    summed = [i for i in left if i in right and i not in kept]
    own = [sizes.product(n for i, n in a.items() if i not in other) for a, other in ((left, right), (right, left))]
    depth = sizes.product(left[i] for i in summed)
    leading = {
        next((i for i in a if i in summed or i not in other), None) for a, other in ((left, right), (right, left))
    }
    if leading <= set(summed):
        require_gain(x.dtype, depth, own[0] * own[1], is_weight_gradient=True)
    elif 1 in own:  # Dot products, which read each element once.
        require_gain(x.dtype, 1, 1, is_weight_gradient=False)
    else:
        columns_are_left = next((i for i in reversed(kept) if i in left or i in right), None) not in right
        columns, rows = own if columns_are_left else own[::-1]
        require_gain(x.dtype, rows, depth * columns, is_weight_gradient=False)
    return einsum(b, equation, x, y)


@rule("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def matmul(b: Lowering, node: Node, x: View, y: View) -> View:
    require(
        min(x.rank, y.rank) >= 2 and (node.op != "MatMul" or x.rank == y.rank == 2), "its operands are not matrices"
    )
    require(x.dtype == y.dtype == node.types[0].dtype, "it mixes dtypes")
    (equal if node.op == "BatchMatMul" else broadcastable)(x.shape[:-2], y.shape[:-2])
    left = "km" if node.attribute("transpose_a") or node.attribute("adj_x") else "mk"
    right = "nk" if node.attribute("transpose_b") or node.attribute("adj_y") else "kn"
    equal([x.shape[left.index("k") - 2]], [y.shape[right.index("k") - 2]])
    batch = string.ascii_uppercase[: max(x.rank, y.rank) - 2]
    left, right = (batch[len(batch) + 2 - operand.rank :] + labels for operand, labels in ((x, left), (y, right)))
    return _product(b, f"{left},{right}->{batch}mn", x, y)


@rule("Einsum")
def einsum_(b: Lowering, node: Node, *operands: View) -> View:
    require(len(operands) == 2, "it is not a product of two tensors")
    *terms, kept = node.attribute("equation").replace("->", ",").split(",")
    spare = [letter for letter in string.ascii_letters if letter not in "".join(terms)]
    hidden = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands)]
    require(len(terms) == 2 and min(hidden) >= 0 and ("..." in kept or not any(hidden)), "its equation is not valid")
    batch = "".join(spare[: max(hidden)])
    terms = [term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, hidden)]
    kept = kept.replace("...", batch)
    for term, rank in ((terms[0], operands[0].rank), (terms[1], operands[1].rank), (kept, len(kept))):
        require(len(set(term)) == len(term) == rank and set(term) <= set("".join(terms)), "it takes a diagonal")
    for label in set(terms[0]) & set(terms[1]):
        (broadcastable if label in batch else equal)(
            *([x.shape[term.index(label)]] for term, x in zip(terms, operands))
        )
    return _product(b, f"{terms[0]},{terms[1]}->{kept}", *operands)
