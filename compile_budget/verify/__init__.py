"""Stage 7: count the code's memory, and judge it. Next: `diagnostics`."""
