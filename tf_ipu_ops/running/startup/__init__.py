"""The folder that `run` puts on PYTHONPATH, so that each Python of the run finds its `sitecustomize`."""
