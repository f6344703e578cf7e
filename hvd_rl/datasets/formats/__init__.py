"""One reader per dataset format, and the RLDS writer. Internal."""
