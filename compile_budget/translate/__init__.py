"""Stage 3: from the joint FX graph to the solvers' `Graph`. Next: `partition`."""
