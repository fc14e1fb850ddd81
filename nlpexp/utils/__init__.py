"""Atomic files, devices, thread counts, input limits and output formatting."""
