"""Stage 1: collect what Dynamo and AOTAutograd traced. The next stage is `passes`."""
