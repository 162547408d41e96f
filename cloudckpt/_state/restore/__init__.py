"""The building blocks of a restore: its plan, tensor destinations, type resolution and optimizer pairing."""
