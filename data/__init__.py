"""From a file or a query to typed rows with keys, and to prepared data."""
