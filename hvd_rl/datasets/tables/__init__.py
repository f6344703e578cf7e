"""A user's own log, with a row per step: CSV, TSV, JSON Lines or Parquet."""
