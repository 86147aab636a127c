"""Do the regions that are wider inside than at their edges some rows at a time."""
