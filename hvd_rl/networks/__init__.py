"""An agent's network: its torso, recurrent core and heads, and how it acts and is trained. Start at `network.py`."""
