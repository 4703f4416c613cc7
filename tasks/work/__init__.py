"""The plain functions that workers run. Each is idempotent, and none imports Prefect or Dask."""
