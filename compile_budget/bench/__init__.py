"""Workloads, and measuring them."""
