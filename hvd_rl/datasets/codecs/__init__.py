"""Containers and encodings that the formats are stored in. Internal."""
