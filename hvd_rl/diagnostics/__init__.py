"""`doctor` and `check-env`. Internal."""
