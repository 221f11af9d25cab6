"""What each precision gains and costs on the pretrained models."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks import hub_models, timing
from benchmarks.suite import Ratio, Row, Suite
from tf_ipu_ops import grappler, switch
from tf_ipu_ops.ir.dtypes import PRECISIONS
from tf_ipu_ops.reporting.race import cosines

_TOKENS = 256


def _in(precision: str, function: Callable[[Any], Any], inputs: list[Any]) -> Callable[[], list[Any]]:
    def call() -> list[Any]:
        with switch.enabled(precision=precision):
            return list(map(function, inputs))

    return call


def _read_english() -> tuple[dict[str, np.ndarray], np.ndarray]:
    """GPT-2's logits in each precision, and the tokens that they should predict."""
    import keras_hub

    model = keras_hub.models.GPT2CausalLM.from_preset("hf://openai-community/gpt2")
    tokens = np.array(model.preprocessor.tokenizer(" ".join(hub_models.sentences(128))))[: 4 * _TOKENS]
    tokens = tokens.reshape(4, _TOKENS)
    inputs = {"token_ids": tf.constant(tokens), "padding_mask": tf.ones_like(tokens)}
    logits = {name: grappler.optimize(lambda x: model(x), precision=name)(inputs) for name in PRECISIONS}
    return {name: x.numpy()[:, :-1] for name, x in logits.items()}, tokens[:, 1:]


def _perplexity(logits: np.ndarray, tokens: np.ndarray) -> float:
    return float(np.exp(np.mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tokens, logits))))


def measure(name: str, seconds: float) -> Row:
    new_function, inputs, _ = hub_models.PRETRAINED[name]()
    calls = {precision: _in(precision, new_function(), inputs) for precision in PRECISIONS}
    results = {precision: call() for precision, call in calls.items()}
    row: Row = {form: time / len(inputs) for form, time in timing.interleaved(calls, seconds, min_rounds=3).items()}
    tokens = None
    if name == "gpt2":
        vectors, tokens = _read_english()
    else:
        vectors = {precision: np.concatenate(own) for precision, own in results.items()}
    for precision in PRECISIONS[1:]:
        distances = 1 - cosines(vectors[precision], vectors["float32"])
        row.update({f"{precision} mean": float(distances.mean()), f"{precision} worst": float(distances.max())})
        if tokens is not None:
            ratio = _perplexity(vectors[precision], tokens) / _perplexity(vectors["float32"], tokens)
            row[f"{precision} perplexity, %"] = 100 * (ratio - 1)
    return row


SUITE = Suite(
    "Milliseconds a call through keras-hub: 16 sentences, one photograph, or a text of 48 tokens. `mean` and `worst` "
    "are 1 less the cosine with float32's result, over 64 embeddings, 2 vectors of logits, or GPT-2's logits on 4 "
    "English texts of 256 tokens. `perplexity` is its rise on those texts.",
    {name: functools.partial(measure, name) for name in hub_models.PRETRAINED},
    ratios=[Ratio(f"{precision} gain", ("float32",), precision) for precision in PRECISIONS[1:]],
    seconds=3,
)
