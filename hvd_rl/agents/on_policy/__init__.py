"""Agents that learn from each round's steps and then drop them."""
