"""Take one graph through the stages, more than once if its code does not fit."""
