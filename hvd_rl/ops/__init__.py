"""Checking hosts and envs, and running jobs under an orchestrator."""
