"""The data checks and the gate."""
