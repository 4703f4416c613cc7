"""Each kind of target: its encoding, loss, predictions and metrics. Start at `base.py`."""
