"""Runs one of the programs in peers/, as `Trial.command` asks."""

import sys
from importlib import import_module

from peers.trial import Trial

if __name__ == "__main__":
    import_module(f"peers.{sys.argv[2]}").main(Trial.given())
