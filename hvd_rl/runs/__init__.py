"""A run folder: its lock, config, summary, metrics, policies and checkpoints, and how a job resumes in it."""
