"""A real MiniLM, which is downloaded. `make test-pretrained` sets up what these need."""

from __future__ import annotations

import re

import pytest

from benchmarks import answers, hub_models
from tests.grappler.harness import Optimized
from tests.test_examples import run

pytest.importorskip("keras_hub", reason="It needs keras-hub and a download. Run `make test-pretrained`.")


def test_minilm_with_open_lengths_never_falls_back():
    new_function, batches, _ = hub_models.embedding()
    stock = new_function()
    ours = Optimized(stock, stock.input_signature)
    assert len({batch["token_ids"].shape for batch in batches}) > 1
    for batch in (*batches, {key: x[:1, :1] for key, x in batches[0].items()}):
        assert answers.difference(ours(batch), stock(batch)) < 1e-4
        assert ours.fallbacks == 0
    assert ours.report.stock_share < 0.02


def test_the_example_finds_the_nearest_sentence():
    output = run("embed_sentences.py", "--query=A recipe for bread", "--top=1", "--batch_size=4", "--seconds=0.01")
    assert "Let the dough rest" in output
    assert re.search(r"Kernels: [1-9]\d*\. Calls that fell back to stock ops: 0\.", output)
    assert float(re.search(r"difference from stock: (\S+)", output)[1]) < 1e-5
    assert output.count("ms for all sentences") == 2
