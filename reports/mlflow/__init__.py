"""The copy of the registry in MLflow."""
