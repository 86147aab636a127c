"""`device_memory`: learn the step while it runs, and give each batch a plan that fits."""
