"""Architectures that nothing was tuned on, with random weights: a check that gains carry over."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from benchmarks import answers, timing
from benchmarks.forms import seeded_step
from benchmarks.suite import Ratio, Row, Suite
from tf_ipu_ops import grappler
from tf_ipu_ops.custom_ops.cpu import runtime

_VOCABULARY, _BATCH, _LENGTH = 4000, 4, 96
_TRANSFORMER = {"vocabulary_size": _VOCABULARY, "num_layers": 3, "hidden_dim": 256, "intermediate_dim": 1024}


class Served(NamedTuple):
    model: keras.Model
    inputs: Any


def _images(model: keras.Model, side: int = 224) -> Served:
    return Served(model, np.random.default_rng(0).random((1, side, side, 3), "float32"))


def _application(name: str, side: int | None = None) -> Served:
    settings = {"weights": None, "input_shape": (side, side, 3), "include_top": False, "pooling": "avg"}
    return _images(getattr(keras.applications, name)(**settings))


def _backbone(name: str, **settings: Any) -> keras.Model:
    import keras_hub

    return getattr(keras_hub.models, f"{name}Backbone")(**settings)


def _transformer(name: str, **settings: Any) -> Served:
    """Its sequences are of several lengths, and padded to the longest."""
    model, random = _backbone(name, **_TRANSFORMER, **settings), np.random.default_rng(0)

    def example(key: str, x: Any) -> np.ndarray:
        if key.endswith("features"):
            return random.standard_normal((_BATCH, 2 * _LENGTH, x.shape[-1]))
        if key.endswith("mask"):
            return np.arange(_LENGTH) < np.linspace(_LENGTH / 2, _LENGTH, _BATCH)[:, None]
        return random.integers(2 if key == "segment_ids" else _VOCABULARY, size=(_BATCH, _LENGTH))

    return Served(model, {key: example(key, x).astype(x.dtype) for key, x in model.input.items()})


def segformer() -> Served:
    stages = {"hidden_dims": [32, 64, 160, 256], "layerwise_depths": [1] * 4, "layerwise_num_heads": [1, 2, 5, 8]}
    stages.update(layerwise_sr_ratios=[8, 4, 2, 1], layerwise_patch_sizes=[7, 3, 3, 3], layerwise_strides=[4, 2, 2, 2])
    encoder = _backbone("MiT", num_layers=4, max_drop_path_rate=0.1, image_shape=(224, 224, 3), **stages)
    return _images(_backbone("SegFormer", image_encoder=encoder, projection_filters=256))


ARCHITECTURES: dict[str, Callable[[], Served]] = {
    "densenet121": functools.partial(_application, "DenseNet121"),
    "xception": functools.partial(_application, "Xception"),
    "nasnet_mobile": functools.partial(_application, "NASNetMobile", 224),
    "mobilenet_v3": functools.partial(_application, "MobileNetV3Large"),
    "efficientnet_v2": functools.partial(_application, "EfficientNetV2B0"),
    "resnet50_v2": functools.partial(_application, "ResNet50V2"),
    "segformer": segformer,
    "llama": functools.partial(_transformer, "Llama", num_query_heads=8, num_key_value_heads=2),
    "gemma": functools.partial(_transformer, "Gemma", num_query_heads=4, num_key_value_heads=1, head_dim=64),
    "mixtral": functools.partial(_transformer, "Mixtral", num_query_heads=8, num_key_value_heads=2, num_experts=4),
    "t5": functools.partial(_transformer, "T5", num_heads=4),
    "whisper": functools.partial(_transformer, "Whisper", num_heads=4),
    "deberta_v3": functools.partial(_transformer, "DebertaV3", num_heads=4),
}


def measure(name: str, seconds: float) -> Row:
    model, inputs = seeded_step(name, ARCHITECTURES)
    inputs = tf.nest.map_structure(tf.constant, inputs)
    declared = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), model.input)
    calls, differences, before = {}, [], runtime.fallback_runs()
    for sizes, signature in (("fixed", None), ("open", [declared])):
        stock = tf.function(lambda x: model(x, training=False), input_signature=signature)
        ours = grappler.optimize(lambda x, stock=stock: stock(x), input_signature=signature)  # They share one trace.
        differences.append(answers.checked(ours(inputs), stock(inputs)))
        calls.update({f"stock {sizes}": functools.partial(stock, inputs), sizes: functools.partial(ours, inputs)})
    row = timing.interleaved(calls, seconds, min_rounds=3)
    return {**row, "difference": max(differences), "fallbacks": runtime.fallback_runs() - before}


SUITE = Suite(
    "Milliseconds a call on Keras 3.15, with random weights: one image of 224 x 224, or 4 sequences of 96 tokens "
    "through three layers of width 256. Each is traced for those sizes (`fixed`), and with all that the model leaves "
    "`open`. `difference` is between our answers and stock's, relative to their largest element.",
    {name: functools.partial(measure, name) for name in ARCHITECTURES},
    ratios=tuple(Ratio(f"{sizes} vs stock", (f"stock {sizes}",), sizes) for sizes in ("fixed", "open")),
    seconds=1.5,
)
