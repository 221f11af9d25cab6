import tensorflow as tf
from tensorflow.python import ipu


class AdamIpuOptimizer(tf.keras.optimizers.Adam):
    """Like Graphcore's, it is written in elementwise ops on float32, not with TensorFlow's fused kernel."""

    def __init__(self, learning_rate=0.001, outline_apply_gradients=False, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.outline_apply_gradients = outline_apply_gradients

    def _resource_apply_dense(self, gradient, weight, apply_state=None):
        first, second = (self._get_hyper(name, tf.float32) for name in ("beta_1", "beta_2"))
        rate, count = self._decayed_lr(tf.float32), tf.cast(self.iterations + 1, tf.float32)

        def advance(*values):
            g, w, m, v = (tf.cast(x, tf.float32) for x in values)
            m, v = first * m + (1 - first) * g, second * v + (1 - second) * g * g
            change = m / (1 - first**count) / (tf.sqrt(v / (1 - second**count)) + self.epsilon)
            return [tf.cast(x, weight.dtype) for x in (w - rate * change, m, v)]

        state = [weight, self.get_slot(weight, "m"), self.get_slot(weight, "v")]
        values = (ipu.outlined_function(advance) if self.outline_apply_gradients else advance)(gradient, *state)
        return tf.group(*(variable.assign(value) for variable, value in zip(state, values)))
