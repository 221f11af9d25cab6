import tensorflow as tf


class AdamIpuOptimizer(tf.keras.optimizers.Adam):
    pass
