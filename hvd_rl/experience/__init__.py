"""Sources of batches for one rank. Internal."""
