"""The settings of a database as a source."""
