"""Stage 5: write the plan as a forward and a backward, and check them. Next: `codegen`."""
