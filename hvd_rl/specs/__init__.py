"""The types that all other packages share: spaces, episodes and rows. They need only NumPy, since actors use them."""
