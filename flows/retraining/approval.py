"""Promoting a challenger that was held or stopped, without training it again."""

import uuid

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.flows.retraining.retention import apply_retention
from shardfit.serving.proof import require_predictions
from shardfit.storage.models.model_folder import read_profiles
from shardfit.storage.registry.entries import Acceptance, Decision, Undecided
from shardfit.storage.registry.registry import Registry
from shardfit.storage.registry.versions import Version
from shardfit.storage.runs.run_history import RunHistory

# The fields of a decision that do not carry over to its approval.
_FIELDS_NOT_CARRIED_OVER = {"at", "pending", "halt", "blamed", "drifting", "refutes_drift", "losses", "event"}


def approve(config: Config) -> Decision | None:
    """Make the waiting challenger the champion. Its event is left for the next retrain to send.

    If the checks stopped the last night before it trained, accept its data for the next retrain, and return None.
    """
    registry = Registry(config)
    registry.note_killed_night()
    with registry.lease.held(config.compute.silence_seconds):
        last = registry.open_trouble
        if isinstance(last, Undecided) and last.findings:
            registry.note(Acceptance(data=last.data, rows=last.rows, findings=last.findings))
            return None
        waiting = registry.waiting()
        if waiting is None or waiting.pending is None:
            raise InputError(
                f"No challenger of {registry.name!r} is waiting for approval. `shardfit runs` lists the nights."
            )
        result = waiting.pending.result
        model = RunHistory(registry.home / "runs" / (result.refit_run or result.run)).model_folder(result.best_epoch)
        require_predictions(model, config, "The challenger")
        fields = waiting.model_dump(exclude=_FIELDS_NOT_CARRIED_OVER)
        fields["reason"] = f"It was approved. {waiting.reason}"
        fields["waived"] = "data checks"
        if any(each.event for each in registry.decisions):
            fields["event"] = uuid.uuid4()
        approved = Decision.model_validate(fields)
        version = Version.model_validate(waiting.pending.model_dump(exclude={"at"}) | {"number": registry.next_number})
        decision = registry.promote(approved, model, version, read_profiles(model))
        apply_retention(registry, config.retrain.keep, config.compute.silence_seconds)
    return decision
