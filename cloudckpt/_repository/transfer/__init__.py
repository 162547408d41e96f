"""Uploading, downloading and copying checkpoint data."""
