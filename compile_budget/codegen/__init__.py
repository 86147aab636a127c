"""Stage 6: compile the two, holding Inductor to the plan. Next: `verify`."""
