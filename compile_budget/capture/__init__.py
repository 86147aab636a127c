"""Stage 1: what Dynamo and AOTAutograd traced. Next: `passes`."""
