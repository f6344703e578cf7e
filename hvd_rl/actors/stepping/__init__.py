"""Steps an actor's envs, and writes what they return as rows."""
