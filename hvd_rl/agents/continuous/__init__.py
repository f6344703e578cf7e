"""Off-policy agents for Box actions."""
