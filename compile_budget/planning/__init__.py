"""Graphs, plans, the memory simulator and the peak solver. No torch."""
