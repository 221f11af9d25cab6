import keras


class Dense(keras.layers.Dense):
    def __init__(self, units, kernel_format=None, kernel_scale=0, kernel_data_initializer=None, **kwargs):
        if callable(kernel_format):
            raise TypeError("The second argument is a float8 format. Pass `activation` by name.")
        super().__init__(units, **kwargs)


class SerialDense(keras.layers.Dense):
    def __init__(self, units, serialization_factor, serialization_dimension, activation=None, **kwargs):
        super().__init__(units, activation, **kwargs)
