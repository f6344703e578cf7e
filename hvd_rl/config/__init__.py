"""Typed settings, presets and overrides. Internal."""
