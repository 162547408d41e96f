"""A run in a store: its log, data transfer and maintenance. Does not import torch."""
