"""Stage 9: what watches the compiled graph while it trains, and limits on whole steps."""
