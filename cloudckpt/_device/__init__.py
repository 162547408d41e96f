"""Tensor memory: byte views, regions, shards, host buffers and device copies."""
