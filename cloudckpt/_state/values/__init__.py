"""The values of a state, and of a decoded tree: their paths, placeholders, adapters and traversal."""
