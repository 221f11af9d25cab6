"""Matrix products."""

from __future__ import annotations

import string

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, broadcastable, equal, require, rule
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.products import einsum
from tf_ipu_ops.ir.views import View


def require_real(dtype: str) -> None:
    require(dtype in dtypes.FLOATS, f"products of {dtype} have no generated code")


def _product(b: Lowering, equation: str, x: View, y: View) -> View:
    """The half types are summed in float32, and rounded once."""
    require_real(x.dtype)
    return b.cast(einsum(b, equation, b.widened(x), b.widened(y)), x.dtype)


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
