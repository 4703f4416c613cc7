"""Reading one night's rows after another, with no flow and no training."""

import numpy as np
import pandas as pd
from samples import settings_for, write

from shardfit import load_config
from shardfit.data.rows.marks import has
from shardfit.flows.runtime.checks import find_kind
from shardfit.kinds.ancestors import Ancestor
from shardfit.kinds.jobs import ReadJob, store_rows


class RowNights:
    """Each night's rows stand for the champion's on the next."""

    def __init__(self, folder, **task):
        self.data = folder / "data"
        self.data.mkdir()
        self.settings = settings_for(str(self.data / "*"), **task) | {"store": str(folder / "store")}
        self.rows = None

    def read(self, frame=None, *overrides, name="all.csv"):
        if frame is not None:
            write(frame, self.data / name)
        champion = self.rows and Ancestor("main", self.rows, None, None)
        kind = find_kind(load_config(self.settings, overrides))
        job = ReadJob(kind, "main", is_nightly=True, champion=champion)
        store_rows(job)
        self.rows = job.rows
        return self.rows.index()

    @property
    def keys(self):
        return self.rows.lineage().keys[:]

    def marked(self, mark):
        return has(self.rows.marks()[:], mark)


def customers(count, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "tenure": random.integers(60, size=count),
            "spend": random.lognormal(3, size=count).round(2),
            "height": random.normal(170, 9, size=count).round(1),
            "visits": random.poisson(20, size=count),
            "plan": random.choice(["basic", "plus", "family"], size=count),
        }
    )
    return frame.assign(label=np.where(frame.spend + random.normal(0, 5, count) > 20, "stays", "leaves"))
