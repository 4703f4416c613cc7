"""Running retrain on a schedule."""
