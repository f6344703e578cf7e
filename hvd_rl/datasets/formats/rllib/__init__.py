"""RLlib's offline logs: single steps in JSON or Parquet, and episodes in Parquet."""
