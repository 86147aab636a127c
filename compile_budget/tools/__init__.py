"""What the commands run. Training imports none of it."""
