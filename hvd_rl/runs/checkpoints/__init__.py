"""Writes checkpoints, and reads them back on any number of ranks."""
