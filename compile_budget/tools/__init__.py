"""Implement the `compile-budget` subcommands. Training imports nothing from this package."""
