from __future__ import annotations

import pytest


@pytest.fixture
def programs(monkeypatch):
    """Those that the pass compiles."""
    from tf_ipu_ops.custom_ops.cpu import plans

    seen, link = [], plans.link
    monkeypatch.setattr(plans, "link", lambda own, **rest: (seen.extend(own), link(own, **rest))[1])
    return seen
