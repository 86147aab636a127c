"""Stage 8: build the log's rows and the messages for the user. Next: `runtime`."""
