"""`Checkpointer` and the public functions."""
