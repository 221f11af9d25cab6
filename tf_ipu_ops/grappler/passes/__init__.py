"""The steps of the pass. `grappler/pipeline.py` gives their order."""
