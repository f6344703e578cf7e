"""One file for each algorithm, named as `agent.name` names it, and what they share. Internal."""
