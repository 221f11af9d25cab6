"""The graph pass: patterns, fusion and in-place selection."""
