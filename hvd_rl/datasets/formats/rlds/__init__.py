"""RLDS: episodes of steps in a TFDS folder, as envlogger, RL Unplugged and `hvd-rl record` write them."""
