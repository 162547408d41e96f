"""Replication, garbage collection, indexing, tagging, verification, repair and removal."""
