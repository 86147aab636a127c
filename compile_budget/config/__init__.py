"""Options, and the places that they come from. No torch."""
