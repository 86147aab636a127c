"""An output projection and its loss, some rows at a time."""
