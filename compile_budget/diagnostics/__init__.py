"""Stage 8: the log's rows, and what the user is told. Next: `runtime`."""
