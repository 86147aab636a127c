"""Reaches the models of a script that does not compile them, and their blocks and heads."""
