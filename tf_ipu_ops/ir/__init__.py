"""Formulas and kernels: the two levels that every back end reads. No TensorFlow here."""
