"""Experiments of many runs: sweeps train them, and reports compare them. Nothing here is public."""
