"""Scores a saved policy: in its env, or from a log. Internal."""
