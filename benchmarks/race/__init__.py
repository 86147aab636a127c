"""The one line against what users would run instead, on a GPU or on the null driver."""
