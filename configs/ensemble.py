"""The default network for tables, and the defaults that come with it."""

from shardfit.configs.training import TrainingConfig

MEMBERS = 4
ENSEMBLE_DEFAULTS = {"hidden": (96, 96, 96), "activation": "gelu", "dropout": 0.0}


def for_an_ensemble(training: TrainingConfig) -> TrainingConfig:
    """Fill in an ensemble's defaults for training.

    The rate stays constant, since the weight average does what a decay would. So a run can always go on.
    """
    optimizer = training.optimizer.with_defaults({"name": "muon"})
    if optimizer.name == "muon":
        optimizer = optimizer.with_defaults({"betas": (0.9, 0.95)})
    schedule = training.schedule.with_defaults({"warmup_epochs": 0.5})
    training = training.with_defaults({"max_epochs": 30, "patience": 5})
    return training.model_copy(update={"optimizer": optimizer, "schedule": schedule})
