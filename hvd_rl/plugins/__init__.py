"""Runs the user's losses and agents, and checks that they train alike on any number of ranks."""
