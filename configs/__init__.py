"""The typed config schema and its loaders."""
