"""Validation and normalization of the user's settings."""
