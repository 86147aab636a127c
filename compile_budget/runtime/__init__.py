"""Code that runs with each training step, around the compiled graphs.

It provides the backward in stages, lazy outputs, the tiled cross-entropy and checks for overwritten
outputs.
"""
