"""What decides whether a retrain has anything new to train on."""

from shardfit.kinds.protocol import Kind
from shardfit.storage.fs.json_records import digest
from shardfit.storage.registry.entries import Fingerprints


def fingerprints_of(kind: Kind) -> Fingerprints:
    """Hash a retrain's data, its training settings and its gate's settings, to tell if any is new since a decision.

    No file is opened unless it has changed. The champion has no part in the hashes.
    """
    config = kind.config
    settings = config.model_dump(
        mode="json",
        include={"seed": True, "tasks": True, "training": True, "parallel": True, "retrain": {"warm_start"}},
        exclude={"tasks": {"__all__": {"train", "dev", "test", "depends"}}},
        exclude_defaults=True,
    )
    # A section that differs from its default only in keys that are left out must count as absent.
    settings = {section: keys for section, keys in settings.items() if keys != {}}
    outside_the_gate = {"warm_start", "incremental", "keep", "stale_after"}
    gate = config.retrain.model_dump(mode="json", exclude=outside_the_gate, exclude_defaults=True)
    model = kind.describe_model()
    return Fingerprints(data=digest(kind.describe_data()), settings=digest([settings, model]), gate=digest(gate))
