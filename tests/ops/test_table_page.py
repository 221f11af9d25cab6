from __future__ import annotations

from tf_ipu_ops import ops
from tools import ops_table


def test_the_page_describes_every_op_as_it_is_defined():
    page = ops_table.PAGE.read_text(encoding="utf-8")
    stale = [op.name for op in ops.FUNCTIONS.values() if f"| {' | '.join(ops_table.description(op))} |" not in page]
    assert not stale, "Run `python -m tools.ops_table`."
