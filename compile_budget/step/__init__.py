"""Hold a training step under its memory limit by choosing how each block or graph call runs."""
