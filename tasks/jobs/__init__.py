"""What workers run to train, score and predict. It needs neither Prefect nor Dask."""
