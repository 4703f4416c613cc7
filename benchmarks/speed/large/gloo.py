"""The reference workload by gloo, which is allreduce's route between machines."""

from speed.options import Options
from speed.outcomes import Field, run_peer
from speed.page import spread, table
from speed.peers_side_by_side import run_reference


def gloo(options: Options) -> list[str]:
    contenders = {
        "shardfit": lambda seed: run_reference(options, seed, "parallel.sync=allreduce", "compute.route=gloo"),
        "DDP": lambda seed: run_peer(options.fashion, seed=seed, epochs=options.epochs, mode="forked DDP"),
    }
    field = Field(contenders, options.repeats)
    rows = [
        (name, spread(field.values(name, "rate"), ",.0f"), f"{field.ratio('rate', name, 'DDP'):.2f}")
        for name in field.runs
    ]
    return [table(["run", "rows/s", "against DDP"], rows)]
