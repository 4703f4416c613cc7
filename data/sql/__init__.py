"""From a query to a Parquet file, which is then read like any other."""
