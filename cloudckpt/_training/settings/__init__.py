"""The settings that a relaunch changes, and their merge with the restored state."""
