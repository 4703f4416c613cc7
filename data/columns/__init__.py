"""What each column holds, and converting rows for a model."""
