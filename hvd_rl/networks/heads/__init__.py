"""Heads turn a torso's features into Q-values, a policy or a state's value."""
