"""Type adapters, which convert records to plain data and back. No module here imports torch."""
