"""Catching a worker in the middle of a shard, so that a fault provably hits work in flight."""

import shutil
from pathlib import Path

from servers import eventually, in_background


class Trap:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        shutil.copy(Path(__file__).with_name("trapped_net.py"), folder)
        self.model = {"factory": "trapped_net:build", "import_path": str(folder)}

    @property
    def steps(self):
        """How many training steps have begun, on all workers."""
        return (self.folder / "steps").stat().st_size if (self.folder / "steps").exists() else 0

    def slow_down(self, seconds_per_step):
        (self.folder / ".pause").write_text(str(seconds_per_step))

    def bait(self):
        self.let_go()
        (self.folder / "bait").touch()

    def caught(self, seconds=120, unless=lambda: False):
        """The id of the process that took the bait."""
        eventually(lambda: any(self.folder.glob("caught-*")) or unless(), seconds)
        return next((int(path.name.partition("-")[2]) for path in self.folder.glob("caught-*")), None)

    def catch(self, function, *arguments):
        """Call it in the background. Returns its future, and the id of the process that took the bait."""
        self.bait()
        running = in_background(function, *arguments)
        caught = self.caught(unless=running.done)
        assert caught, running.result(0)
        return running, caught

    def let_go(self):
        for path in [self.folder / "bait", *self.folder.glob("caught-*")]:
            path.unlink(missing_ok=True)
