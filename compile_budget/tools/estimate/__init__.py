"""What would fit on a GPU, and how fast, found without a GPU and without weights."""
