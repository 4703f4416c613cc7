"""The retrain flow: skip, or train a challenger and then promote or reject it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from prefect import get_run_logger

from shardfit.configs.loading import load_config
from shardfit.configs.schema import Config
from shardfit.flows.retraining.challenge import Challenge
from shardfit.flows.retraining.mirror import mirrored
from shardfit.flows.retraining.module_challenge import ModuleChallenge
from shardfit.flows.retraining.retention import apply_retention, exceeds_retention
from shardfit.flows.runtime.checks import check_places
from shardfit.flows.runtime.compute import engine_for
from shardfit.flows.runtime.config_turns import taking_turn
from shardfit.flows.runtime.credentials import store_credentials
from shardfit.flows.runtime.hosting import hosted_flow
from shardfit.flows.runtime.progress import Status, announce
from shardfit.flows.runtime.reporting import store_report
from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.runtime.snapshots import snapshotted
from shardfit.flows.training.recovery import holding
from shardfit.promotion.gate import check_gate
from shardfit.storage.models.model_folder import read_description
from shardfit.storage.registry.registry import Decision, Registry
from shardfit.storage.runs.results import RetrainResult, TrainResult
from shardfit.storage.runs.run_history import REPORT


@dataclass(frozen=True)
class _Waivers:
    ignore_champion: bool
    accept_data: bool

    def reopen(self, earlier: Decision) -> bool:
        """A rejection may have come from a test that is waived now."""
        if earlier.version or earlier.against is None or earlier.waived == "champion":
            return False
        return self.ignore_champion or (self.accept_data and not earlier.waived)


@hosted_flow
def retrain(
    config: str | Path | dict[str, Any] | Config,
    overrides: Sequence[str] = (),
    ignore_champion: bool = False,
    accept_data: bool = False,
) -> RetrainResult:
    """Train on new data or settings, and replace the champion if the new model is at least as good.

    Args:
        config: The path of a config file, or its settings.
        overrides: Settings to change, each as KEY=VALUE, such as training.max_epochs=5.
        ignore_champion: Judge the new model on its own, after a change that the champion cannot be scored under.
        accept_data: Train on this data though the data checks would stop it, after a change that is meant.
    """
    settings = load_config(config, overrides)
    page = RunPage(settings.name, artifacts=settings.tracking.artifacts)
    page.name("retrain")
    waivers = _Waivers(ignore_champion, accept_data)
    with page.showing_a_stop(), store_credentials(settings), mirrored(settings):
        check_places(settings)
        with taking_turn(config, overrides, settings), snapshotted(settings, "retrain") as data:
            result = _night(data.config, page, waivers)
        if data.is_resumed and result.decision == "skipped":
            # Those rows had been judged after all, and the database may have newer ones.
            with snapshotted(settings, "retrain") as data:
                result = _night(data.config, page, waivers)
    get_run_logger().info("%s. %s", result.headline, result.reason)
    return result


def _night(settings: Config, page: RunPage, waivers: _Waivers) -> RetrainResult:
    registry, keep = Registry(settings), settings.retrain.keep
    # A night with nothing to do takes no lease, and so adds nothing to the registry's log.
    result = None if exceeds_retention(registry, keep) else _skip(settings, registry, page, waivers)
    if result is None:
        with holding(registry.lease, settings.compute):
            # The last holder may have settled it.
            result = _skip(settings, registry, page, waivers)
            result = result or _challenge(settings, registry, page, waivers)
            for number in apply_retention(registry, keep, settings.compute.silence_seconds):
                announce(Status(f"Removed version {number}, since retrain.keep is {keep}"))
    return result


def _kind_of(settings: Config) -> type[Challenge | ModuleChallenge]:
    return ModuleChallenge if settings.has_own_module else Challenge


def _skip(settings: Config, registry: Registry, page: RunPage, waivers: _Waivers) -> RetrainResult | None:
    """The result, if a decision on this data and these settings still stands."""
    fingerprints = _kind_of(settings).fingerprints(settings)
    earlier = registry.ruling_on(fingerprints, ignore_champion=waivers.ignore_champion)
    if not earlier or waivers.reopen(earlier):
        return None
    if earlier.version in registry.kept() and not settings.has_own_module:
        # A new gate is not tried until there is new data, but its typing errors should show today.
        check_gate(settings, read_description(registry.find(earlier.version).folder).tasks)
    result = _result(registry, decision="skipped", reason=_reason_to_skip(earlier, registry))
    page.show_decision(result, None)
    return result


def _challenge(settings: Config, registry: Registry, page: RunPage, waivers: _Waivers) -> RetrainResult:
    challenge = _kind_of(settings)(settings, registry, **asdict(waivers))
    with engine_for(settings) as engine:
        decision, challenger, run = challenge.hold(engine, page)
        result = _result_of(registry, decision, challenger)
        page.show_decision(result, decision)
        if challenger.report:
            store_report(engine, settings, run, challenger.best_epoch)
    return result


def _result_of(registry: Registry, decision: Decision, challenger: TrainResult) -> RetrainResult:
    later = decision.champion_on_new_rows
    return _result(
        registry,
        decision=decision.outcome,
        reason=decision.reason,
        challenger=challenger,
        champion_on_new_rows={task: {"rows": each.rows, **each.metrics} for task, each in later.items()} or None,
        champion_promised={task: each.promised for task, each in later.items()} or None,
    )


def _reason_to_skip(earlier: Decision, registry: Registry) -> str:
    same = f"The data and the settings are the same as on {earlier.at:%Y-%m-%d at %H:%M} UTC, when"
    if earlier.version is None:
        return f"{same} their model was rejected. {earlier.reason}"
    return (
        f"{same} they gave version {earlier.version}{', since rolled back' * (earlier.version in registry.withdrawn)}."
    )


def _result(registry: Registry, **outcome: Any) -> RetrainResult:
    champion = registry.champion()
    if champion is None:
        return RetrainResult(**outcome)
    trained = champion.version.result
    # The store may have moved since the version was written.
    report = trained.report and str(registry.home / "runs" / trained.run / REPORT)
    in_use = dict(trained) | {"model": str(champion.folder), "report": report}
    return RetrainResult(**outcome, **in_use, version=champion.version.number)
