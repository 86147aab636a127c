"""Estimate what would fit on a GPU, and how fast, without a GPU and without weights."""
