"""Holds a training step to its limit, by choosing a row of a plan table for each call."""
