"""Step 1 of reading a table: its files are parsed into Arrow columns, and its cells into values.

A table is a user's own log with a row per step, as CSV, TSV, JSON Lines, Parquet or an Excel workbook.
Nothing here decides what a column means. `schema` does that, and `episodes` then builds the episodes.
"""
