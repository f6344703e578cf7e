"""Trains every combination of some settings."""
