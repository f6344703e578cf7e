"""One reader per format, each yielding episodes, and the RLDS writer. Internal."""
