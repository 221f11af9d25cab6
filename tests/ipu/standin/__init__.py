"""A host stand-in for the Poplar SDK and Graphcore's TensorFlow. It imports nothing from the package under test.

`include/` and `src/` are Poplar, PopLibs and the plugin; `python/ipu` is `tensorflow.python.ipu`; `addons/` is the
add-ons. It checks that custom ops keep to the interfaces. It says nothing about an IPU's accuracy or speed.
"""
