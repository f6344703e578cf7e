"""Computes the actions of a rank's envs."""
