"""Starting, checking and watching Dask's workers."""
