"""Stage 6: compile the forward and backward, holding Inductor to the plan. Next: `verify`."""
