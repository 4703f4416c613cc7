"""The stages of the train flow."""
