"""Detects a preemption, and keeps the job's processes alive until it has saved."""
