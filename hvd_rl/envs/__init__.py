"""Makes envs, and reads their spaces, masks and metrics. It needs only NumPy and Gymnasium."""
