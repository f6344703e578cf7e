"""A run folder: its lock, config, summary, metrics and policy files. Internal."""
