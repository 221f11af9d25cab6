"""The `run` command. `launch.py` starts the script, `startup/` turns the pass on in it, and `journal.py` sums up."""
