"""Custom ops and a graph pass that make TensorFlow models faster and leaner."""
