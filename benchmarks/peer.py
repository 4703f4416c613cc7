"""Runs one of the programs in peers/, as `Trial.command` asks."""

import sys
from importlib import import_module

from peers.trial import Trial

from shardfit.core.imports import importing_for_good

if __name__ == "__main__":
    with importing_for_good():
        program = import_module(f"peers.{sys.argv[2]}")
    program.main(Trial.given())
