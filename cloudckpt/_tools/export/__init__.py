"""Export of a checkpoint to local files and directories."""
