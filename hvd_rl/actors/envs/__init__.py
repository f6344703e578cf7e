"""Making and stepping envs, inside the actor process. Internal."""
