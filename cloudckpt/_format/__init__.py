"""The stored format: keys, log records, manifests, annotations and index pages. Does not import torch."""
