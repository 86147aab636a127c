"""Stage 7: count the compiled code's memory and check it against the limit. Next: `diagnostics`."""
