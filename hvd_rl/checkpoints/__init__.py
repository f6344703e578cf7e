"""Writing checkpoints, and reading them back on any number of ranks. Internal."""
