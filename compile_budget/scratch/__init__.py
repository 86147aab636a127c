"""The memory that library kernels use inside, which no graph shows."""
