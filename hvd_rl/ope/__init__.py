"""Off-policy evaluation: judges policies on a log, with no env."""
