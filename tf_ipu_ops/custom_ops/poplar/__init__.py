"""The IPU back end: formulas as PopLibs calls, made by the library in `src/` when Graphcore's TensorFlow compiles."""
