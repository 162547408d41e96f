"""Import of checkpoints that other tools wrote."""
