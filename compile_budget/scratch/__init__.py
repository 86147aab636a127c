"""Find the scratch memory that library kernels use internally, which no graph shows."""
