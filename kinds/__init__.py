"""The kinds of model: built-in tasks, and a module of type torch. They need neither Prefect nor Dask."""
