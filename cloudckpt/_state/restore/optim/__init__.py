"""Restore optimizers and their schedulers."""
