"""What every stage needs to know of an FX node: its sizes, its origin, how it runs."""
