"""Step 3 of reading a log: its rows and their schema become episodes. Nothing is guessed here."""
