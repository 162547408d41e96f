"""Conversion between Python objects and a JSON tree with named tensors."""
