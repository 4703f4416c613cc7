"""Telling whether a retrain has anything new to work on, without opening a file that has not changed."""

from collections.abc import Mapping
from typing import Any

from shardfit.configs.schema import Config
from shardfit.data.datasets.identity import hashes_of
from shardfit.data.datasets.task_files import Splits
from shardfit.kinds.module.files import DEPENDS, ItemFiles
from shardfit.storage.fs.blocks import digest
from shardfit.storage.registry.registry import Fingerprints


def fingerprints_of(config: Config, files: Mapping[str, Splits], model: Mapping[str, Any]) -> Fingerprints:
    """`model` is from `describe_model`. Paths and the champion have no part in them."""
    return _fingerprints(config, {task: hashes_of(splits, config) for task, splits in files.items()}, model)


def item_fingerprints(config: Config, files: ItemFiles, model: Mapping[str, Any]) -> Fingerprints:
    return _fingerprints(config, files.described("train", "dev", "test"), {**model, **files.described(DEPENDS)})


def _fingerprints(config: Config, data: object, model: Mapping[str, Any]) -> Fingerprints:
    settings = config.model_dump(
        mode="json",
        include={"seed": True, "tasks": True, "training": True, "parallel": True, "retrain": {"warm_start"}},
        exclude={"tasks": {"__all__": {"train", "dev", "test", "depends"}}},
        exclude_defaults=True,
    )
    # A section that differs from its default only in keys that are left out must count as absent.
    settings = {section: keys for section, keys in settings.items() if keys != {}}
    gate = config.retrain.model_dump(mode="json", exclude={"warm_start", "keep"}, exclude_defaults=True)
    return Fingerprints(data=digest(data), settings=digest([settings, dict(model)]), gate=digest(gate))
