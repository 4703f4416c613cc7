"""Using a trained model, with neither Prefect nor Dask."""
