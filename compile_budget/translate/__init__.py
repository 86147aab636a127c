"""Stage 3: translate the joint FX graph into the solvers' `Graph`. Next: `partition`."""
