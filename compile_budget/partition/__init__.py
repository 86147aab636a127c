"""Stage 4: ask a solver what to save and what to recompute. Next: `emit`."""
