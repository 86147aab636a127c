"""Facts about FX nodes that every stage needs (sizes, origin, how they run), and our own ops."""
