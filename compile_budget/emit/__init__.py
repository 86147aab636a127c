"""Stage 5: write a plan as a forward and a backward, and check them. Next is `codegen`."""
