"""The pass for the IPU. No Grappler runs on a compiled function, so this one edits the trace before XLA sees it."""
