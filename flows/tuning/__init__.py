"""The parts of the tune flow."""
