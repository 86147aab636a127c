"""The planner's graph, its memory simulator and the peak solver. Nothing here imports torch."""
