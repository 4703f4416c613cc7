"""The retrain flow: skip, or train a challenger and then promote or reject it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prefect import get_run_logger

from shardfit.configs.compute import ComputeConfig
from shardfit.configs.loading import load_config
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, LeaseError, RequestError, StoppedError, StoreError
from shardfit.flows.retraining.bad_files import left_out_sentence
from shardfit.flows.retraining.events import send_owed_events
from shardfit.flows.retraining.fingerprints import fingerprints_of
from shardfit.flows.retraining.ledger import Ledger, Waivers
from shardfit.flows.retraining.mirror import mirrored
from shardfit.flows.retraining.night import Venue
from shardfit.flows.retraining.notifying import notifying
from shardfit.flows.retraining.retention import apply_retention, exceeds_retention
from shardfit.flows.retraining.ways_out import run_night
from shardfit.flows.runtime.checks import check_store, check_writable, find_kind
from shardfit.flows.runtime.compute import engine_for
from shardfit.flows.runtime.config_turns import taking_turn
from shardfit.flows.runtime.credentials import store_credentials
from shardfit.flows.runtime.hosting import hosted_flow
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.runtime.reporting import store_report
from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.runtime.snapshots import snapshotted
from shardfit.flows.training.recovery import holding
from shardfit.promotion.gate import check_gate
from shardfit.serving.proof import require_predictions
from shardfit.storage.fs.chunk_cache import caching_chunks
from shardfit.storage.fs.reserve import keep_reserve, release_reserve
from shardfit.storage.models.model_folder import read_description
from shardfit.storage.registry.entries import Decision, Fingerprints
from shardfit.storage.registry.registry import Registry
from shardfit.storage.runs.results import RetrainResult, TrainResult
from shardfit.storage.runs.run_history import REPORT


@hosted_flow
def retrain(
    config: str | Path | dict[str, Any] | Config,
    overrides: Sequence[str] = (),
    ignore_champion: bool = False,
    accept_data: bool = False,
) -> RetrainResult:
    """Train on new data or settings, and replace the champion unless the new model is clearly worse.

    Args:
        config: The path of a config file, or its settings.
        overrides: Settings to change, each as KEY=VALUE, such as training.max_epochs=5.
        ignore_champion: Judge the new model on its own, after a change that the champion cannot be scored under.
        accept_data: Go on though the data checks or the gate would stop this data, after a change that is meant.

    Returns:
        The decision and its reason, the champion after it, and the challenger if one was trained.

    Example:
        >>> result = shardfit.retrain("income.yaml")
        >>> print(result.decision, result.version, result.reason)
    """
    settings = load_config(config, overrides)
    page = RunPage(settings.name, artifacts=settings.tracking.artifacts)
    page.name("retrain")
    with (
        notifying(settings),
        page.showing_a_stop(),
        store_credentials(settings),
        mirrored(settings),
        caching_chunks(settings.compute),
    ):
        check_writable(settings)
        ledger = Ledger(settings, Waivers(ignore_champion, accept_data), sends_events=page.is_seen)
        with taking_turn(config, overrides, settings), _recording_failures(ledger, settings):
            ledger.registry.note_killed_night()
            send_owed_events(ledger.registry, page)
            _tidy_up(ledger.registry, settings)
            with snapshotted(settings, "retrain") as data:
                result = _skip_or_challenge(data.config, ledger, page)
            if data.is_resumed and result.decision == "skipped":
                # Those rows had been judged after all, and the database may have newer ones.
                with snapshotted(settings, "retrain") as data:
                    result = _skip_or_challenge(data.config, ledger, page)
    get_run_logger().info("%s. %s", result.headline, result.reason)
    return result


@contextmanager
def _recording_failures(ledger: Ledger, settings: Config) -> Iterator[None]:
    """Log in the registry that the block stopped or failed, remove what is no longer needed, and raise again.

    Nothing is logged if the run was cancelled, or if another process holds the lease. If a request to the store failed,
    the disk may be full, so a file that reserves space is deleted first to make room for the log.
    """
    try:
        yield
    except (StoppedError, LeaseError):
        raise
    except Exception as error:
        try:
            if isinstance(error, RequestError):
                release_reserve(ledger.registry.home)
            ledger.note_trouble(error)
            _tidy_up(ledger.registry, settings.model_copy(update={"compute": _never_waiting(settings.compute)}))
        except StoreError as second:
            # The store may be what failed, and its second error must not hide the first.
            announce(Notice(f"The store was not brought up to date. {second}"))
        raise


def _never_waiting(compute: ComputeConfig) -> ComputeConfig:
    """Return the compute settings, changed to fail at once if another process holds a lease."""
    return compute.model_copy(update={"when_busy": "exit"})


def _tidy_up(registry: Registry, settings: Config) -> None:
    """Remove old versions and runs. With nothing to remove it takes no lease, and so adds nothing to the log."""
    if exceeds_retention(registry, settings.retrain.keep):
        with holding(registry.lease, settings.compute):
            _apply_retention(registry, settings)


def _apply_retention(registry: Registry, settings: Config) -> None:
    """Remove what retrain.keep leaves no room for, and say so. The caller holds the registry's lease."""
    keep = settings.retrain.keep
    for number in apply_retention(registry, keep, settings.compute.silence_seconds):
        announce(Status(f"Removed version {number}, since retrain.keep is {keep}"))


def _skip_or_challenge(settings: Config, ledger: Ledger, page: RunPage) -> RetrainResult:
    """Skip the night if an earlier decision still stands, and else train a challenger and decide on it.

    The training holds the registry's lease, which keeps other retrains out. Afterwards it publishes the decision and
    the report, removes old versions, and reserves some disk space so that a later failure can be logged.
    """
    registry = ledger.registry
    registry.refresh()
    kind = find_kind(settings)
    check_store(kind)
    fingerprints = fingerprints_of(kind)
    if result := _skip(settings, fingerprints, ledger, page):
        return result
    entries = len(registry.entries)
    with holding(registry.lease, settings.compute):
        # Taking the lease adds one entry.
        if len(registry.entries) > entries + 1:
            # Another process was at work meanwhile. It may have settled it, and the files may have changed.
            kind = find_kind(settings)
            check_store(kind)
            fingerprints = fingerprints_of(kind)
            if result := _skip(settings, fingerprints, ledger, page):
                return result
        ledger.begin(kind, fingerprints)
        with engine_for(settings) as engine:
            decision, judgement = run_night(Venue(engine, ledger, page), kind)
            challenger = judgement.result
            result = _result_of_challenge(registry, decision, challenger)
            send_owed_events(registry, page)
            page.show_decision(result, decision)
            if challenger.report:
                store_report(engine, settings, judgement.run, challenger.best_epoch)
        _apply_retention(registry, settings)
    _require_a_working_champion(registry, settings, decision)
    with suppress(RequestError):  # A disk that is full has no room to set aside.
        keep_reserve(registry.home)
    return result


def _skip(settings: Config, fingerprints: Fingerprints, ledger: Ledger, page: RunPage) -> RetrainResult | None:
    """Skip the night and return its result, if the same data and settings were judged before. Else return None.

    The flags of retrain may reopen that decision. Even a skipped night fails on a gate with wrong settings, or on a
    champion that can no longer run.
    """
    registry = ledger.registry
    earlier = registry.standing_decision(fingerprints, ignore_champion=ledger.waivers.ignore_champion)
    if not earlier or ledger.waivers.reopen(earlier):
        return None
    if earlier.version in registry.kept():
        # A new gate is not tried until there is new data, but its typing errors should show today.
        check_gate(settings, read_description(registry.find(earlier.version).folder).tasks)
    _require_a_working_champion(registry, settings, earlier)
    reason = _reason_to_skip(earlier, registry)
    if earlier.version and earlier.left_out:
        reason += f" {left_out_sentence(earlier.left_out)}"
    result = _result_with_champion(registry, decision="skipped", reason=reason)
    ledger.note_skip(result.reason)
    page.show_decision(result, None)
    return result


def _require_a_working_champion(registry: Registry, settings: Config, decision: Decision) -> None:
    """Fail a night that leaves a champion which its module, as it is today, can no longer run."""
    if settings.model_kind.builds_network or decision.version == registry.champion_number:
        return
    champion = registry.champion()
    if champion is None:
        return
    try:
        require_predictions(champion.folder, settings, f"Version {champion.version.number}, the champion,")
    except InputError as error:
        way = "run `shardfit approve`" if decision.halt else "retrain once with --ignore-champion"
        raise InputError(
            f"{error}\nNo challenger has replaced it. {decision.reason}\nUndo the edit, and the champion serves again. "
            f"To take the challenger anyway, {way}."
        ) from error


def _result_of_challenge(registry: Registry, decision: Decision, challenger: TrainResult) -> RetrainResult:
    """Make the result of a night that trained a challenger."""
    on_new_rows = decision.champion_on_new_rows
    return _result_with_champion(
        registry,
        decision=decision.outcome,
        reason=decision.reason,
        challenger=challenger,
        row_changes=decision.row_changes or None,
        champion_on_new_rows={task: {"rows": each.rows, **each.metrics} for task, each in on_new_rows.items()} or None,
        champion_promised={task: each.promised for task, each in on_new_rows.items()} or None,
    )


def _reason_to_skip(earlier: Decision, registry: Registry) -> str:
    """Say when the same data and settings were judged, and what came of it."""
    same = f"The data and the settings are the same as on {earlier.at:%Y-%m-%d at %H:%M} UTC, when"
    if earlier.halt:
        return f"{same} their model was held. It waits for `shardfit approve`. {earlier.reason}"
    if earlier.version is None:
        return f"{same} their model was rejected. {earlier.reason}"
    if earlier.version in registry.withdrawn:
        return f"{same} they gave version {earlier.version}, since rolled back."
    return f"{same} they gave version {earlier.version}."


def _result_with_champion(registry: Registry, **outcome: Any) -> RetrainResult:
    """Make a result from the fields in `outcome`, and from the champion's training if there is a champion."""
    champion = registry.champion()
    if champion is None:
        return RetrainResult(**outcome)
    trained = champion.version.result
    # The store may have moved since the version was written.
    report = str(registry.home / "runs" / trained.run / REPORT) if trained.report else None
    in_use = dict(trained) | {"model": str(champion.folder), "report": report}
    return RetrainResult(**outcome, **in_use, version=champion.version.number)
