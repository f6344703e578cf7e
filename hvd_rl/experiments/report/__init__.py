"""Compares runs on one page."""
