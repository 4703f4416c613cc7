"""A model's folder, and reading earlier format versions."""
