"""DQN and its variants."""
