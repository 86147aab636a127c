"""Load workloads, and measure their memory, time and gradients."""
