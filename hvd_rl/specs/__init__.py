"""The shared vocabulary. It needs only NumPy, because actors import it. Internal."""
