"""The parts of the backtest flow."""
