"""Stand-in for Graphcore's add-ons: their signatures, on stock Keras."""
