"""Keeps the mirror, a copy of the run at `checkpoint.mirror` that outlives its machines."""
