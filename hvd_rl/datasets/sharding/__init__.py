"""Reads a rank's share of a dataset, into memory or a cache on disk."""
