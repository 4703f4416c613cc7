"""A module that a program hands to the builder."""
