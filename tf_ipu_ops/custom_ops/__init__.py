"""The TensorFlow ops, their gradients, and the back ends that run formulas."""
