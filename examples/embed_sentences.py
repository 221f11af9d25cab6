"""Embeds sentences with a pretrained model, ranks them by their likeness to a query, and times that beside stock.

It needs `pip install '.[pretrained]'`. The first run downloads the model from huggingface.co.
"""

from __future__ import annotations

import functools
from pathlib import Path

import keras_hub
import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_ipu_ops as ipu
from tf_ipu_ops import timing

MODEL = flags.DEFINE_string("model", "hf://sentence-transformers/all-MiniLM-L6-v2", "A keras-hub preset or its folder.")
QUERY = flags.DEFINE_string("query", "How can I make my neural network run faster?", "What to look for.")
SENTENCES = flags.DEFINE_string("sentences", None, "A text file with one sentence a line. Without it, a few examples.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 16, "Sentences a call.", lower_bound=1)
TOP = flags.DEFINE_integer("top", 3, "How many of the nearest sentences to print.", lower_bound=1)
SECONDS = flags.DEFINE_float("seconds", 2, "Time to spend on timing. 0 leaves it out.", lower_bound=0)

EXAMPLES = (
    "Let the dough rest overnight, and bake it in a very hot oven.",
    "Fusing layers speeds up a deep learning model.",
    "The night train to the coast leaves at ten.",
    "A processor waits longer for memory than for arithmetic.",
    "Geese fly south when the lakes begin to freeze.",
    "She tuned the violin before the second movement.",
    "Most of the garden lies in shade after noon.",
)


def tokenized(preprocessor, sentences: list[str]) -> dict[str, tf.Tensor]:
    """Padded only as far as the longest of them, so each batch has a length of its own."""
    inputs = preprocessor(sentences)
    longest = np.sum(inputs["padding_mask"], axis=1).max()
    return {key: tf.cast(value[:, :longest], "int32") for key, value in inputs.items()}


def embed(backbone, inputs: dict[str, tf.Tensor]) -> tf.Tensor:
    """The mean of each sentence's token vectors, scaled to a length of 1."""
    states = backbone(inputs)
    states = states["sequence_output"] if isinstance(states, dict) else states
    mask = tf.cast(inputs["padding_mask"], states.dtype)[..., None]
    return tf.math.l2_normalize(tf.reduce_sum(states * mask, axis=1), axis=-1)


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    lines = Path(SENTENCES.value).read_text().splitlines() if SENTENCES.value else EXAMPLES
    sentences = [line for line in lines if line.strip()]
    if not sentences:
        raise app.UsageError(f"{SENTENCES.value} holds no sentences.")
    backbone = keras_hub.models.Backbone.from_preset(MODEL.value)
    preprocessor = keras_hub.models.TextClassifierPreprocessor.from_preset(MODEL.value)
    groups = [sentences[start : start + BATCH_SIZE.value] for start in range(0, len(sentences), BATCH_SIZE.value)]
    batches = [tokenized(preprocessor, group) for group in ([QUERY.value], *groups)]

    # With the batch and the length left open, one trace and one compile serve every batch.
    signature = [{key: tf.TensorSpec((None, None), "int32") for key in batches[0]}]
    stock = tf.function(lambda inputs: embed(backbone, inputs), input_signature=signature)
    ours = ipu.optimize(stock)

    def vectors(function) -> np.ndarray:
        return np.concatenate([function(batch) for batch in batches])

    found = vectors(ours)
    likeness = found[1:] @ found[0]
    print(f"Nearest to: {QUERY.value}")
    for index in np.argsort(-likeness)[: TOP.value]:
        print(f"  {likeness[index]:5.2f}  {sentences[index]}")
    report = ipu.reports()[-1]
    print(f"\nKernels: {len(report.kernels)}. Calls that fell back to stock ops: {report.fallbacks}.")
    print(f"Largest difference from stock: {np.abs(found - vectors(stock)).max():.1e}")
    if SECONDS.value:
        calls = {"tf_ipu_ops": functools.partial(vectors, ours), "stock": functools.partial(vectors, stock)}
        for name, milliseconds in timing.interleaved(calls, SECONDS.value).items():
            print(f"{name:10}  {milliseconds:8.1f} ms for all sentences")


if __name__ == "__main__":
    app.run(main)
