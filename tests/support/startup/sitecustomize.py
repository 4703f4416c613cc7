"""Every Python process that a test starts runs this first. It saves a quarter of the CPU that their imports take."""

import atexit
import gc

gc.set_threshold(50_000, 20, 20)
# Python would otherwise search all of PyTorch for cycles on its way out.
atexit.register(gc.freeze)
