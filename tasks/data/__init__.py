"""What workers run to prepare and check data. It needs neither Prefect nor Dask."""
