"""A log's observation and action spaces, and how they fit an env's or a policy's."""
