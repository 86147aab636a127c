"""The parquet log: its schema, its writer and the queries on it. No torch."""
