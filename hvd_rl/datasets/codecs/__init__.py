"""Decodes the containers and encodings that the formats are stored in."""
