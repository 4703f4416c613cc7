"""Finding a table in a file: its dialect, header, notation and any row of sums."""
