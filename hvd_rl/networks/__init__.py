"""Torsos, heads and layers. Internal."""
