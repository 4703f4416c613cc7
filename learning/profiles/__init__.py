"""What a model records of its training rows, and scoring rows whose columns are named."""
