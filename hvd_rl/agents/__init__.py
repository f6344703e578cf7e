"""Networks, heads, losses, exploration and the policy. Internal."""
