"""Processes that step environments, and the rank's end of their channels. Internal."""
