"""Which rows meet in which step."""
