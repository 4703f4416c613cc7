"""The stages of the retrain flow."""
