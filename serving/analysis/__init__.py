"""Looking into a model: by segment, beside another, and row by row."""
