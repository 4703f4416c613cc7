"""Train a challenger, judge it against the champion, and commit the decision."""

from collections.abc import Mapping
from functools import partial

from shardfit.configs.cancellation import stop_if_cancelled
from shardfit.configs.errors import InputError
from shardfit.configs.locations import redacted_within
from shardfit.configs.schema import Config
from shardfit.flows.champion import Champion
from shardfit.flows.checks import check_job
from shardfit.flows.compute import engine_for
from shardfit.flows.run_page import RunPage
from shardfit.flows.stages import prepare_data
from shardfit.flows.train import train_to_the_end
from shardfit.learning.features import Features
from shardfit.learning.findings import TaskFindings
from shardfit.learning.gate import Ruling, check_gate, rule_on
from shardfit.reports.trackers import Trackers
from shardfit.storage.fingerprints import fingerprints_of
from shardfit.storage.holdout import HoldoutKey
from shardfit.storage.ingredients import describe_model
from shardfit.storage.prepared import locate_prepared
from shardfit.storage.registry import Attempt, Decision, Registry
from shardfit.storage.results import TrainResult
from shardfit.storage.run import open_run
from shardfit.storage.versions import Version, library_versions, write_profiles
from shardfit.tasks.work.setup import NetworkSetup


class Challenge:
    """The files are looked up once, so that the decision is recorded for the data that was trained on."""

    def __init__(self, config: Config, registry: Registry, *, ignore_champion: bool) -> None:
        self._config, self._registry, self._files = config, registry, check_job(config)
        for name, task in config.tasks.items():
            if not (task.dev or task.dev_fraction):
                raise InputError(
                    f"tasks.{name}.dev_fraction is 0, so no rows are left to judge a challenger on. Raise it, or set "
                    f"tasks.{name}.dev."
                )
        splits = {name: files.splits for name, files in self._files.items()}
        self._fingerprints = fingerprints_of(config, splits, describe_model(config))
        self._against = registry.champion_number
        registered = None if ignore_champion else registry.champion()
        self._champion = registered and Champion(registered, config, self._files)
        self._keys = self._champion.holdout_keys if self._champion else {}
        self._warm_start = self._champion and self._champion.as_starting_point()
        self._trained_with = self._warm_start or config
        model = describe_model(self._trained_with)
        self._data = {
            name: locate_prepared(self._trained_with, files, model, None if files.config.dev else self._keys.get(name))
            for name, files in self._files.items()
        }
        self.run = open_run(self._trained_with, self._data, model)
        self.run.outer_leases.append(registry.lease)

    def hold(self, page: RunPage) -> tuple[Decision, TrainResult]:
        config, run, trackers = self._trained_with, self.run, Trackers(self._config)
        if not run.started and run.name not in [attempt.run for attempt in self._registry.attempts[-1:]]:
            self._registry.note(Attempt(run=run.name, prepared=[each.fingerprint for each in self._data.values()]))
        with engine_for(config) as engine:
            prepare = partial(prepare_data, engine, config, self._files, self._data)
            prepare()
            self._check_held_out_rows()
            # First, since a champion that cannot read the new data should not cost a training.
            champion = self._champion.score(engine, self._data) if self._champion else {}
            setup = NetworkSetup(config, self._data, run.blocks, code=run.identity["model"]["code"])
            result = train_to_the_end(engine, setup, run, prepare, page, trackers)
        write_profiles(run.champion_folder, self._champion.profiles() if self._champion else {})
        stop_if_cancelled()
        return self._decide(result, champion), result

    def _check_held_out_rows(self) -> None:
        check_gate(self._config, {name: prepared.index().task for name, prepared in self._data.items()})
        for name, prepared in self._data.items():
            if not prepared.rows("dev"):
                raise InputError(
                    f"tasks.{name}.train has so few rows ({prepared.rows('train')}) that none was held out to judge a "
                    f"challenger on. Add rows, or set tasks.{name}.dev."
                )

    def _decide(self, result: TrainResult, champion: Mapping[str, TaskFindings]) -> Decision:
        challenger = {task: found.in_brief() for task, found in self.run.findings_of(result.best_epoch).items()}
        if challenger.keys() != self._data.keys():
            raise InputError(f"{self.run.folder} lacks the scores of its best epoch. Delete that folder and run again.")
        ruling = self._ruling(result, challenger, champion)
        decision = Decision(
            fingerprints=self._fingerprints,
            run=result.run,
            epoch=result.best_epoch,
            weights_sha256=result.weights_sha256,
            against=self._against,
            reason=ruling.reason,
            challenger=challenger,
            champion=dict(champion),
        )
        if not ruling.passes:
            return self._registry.reject(decision)
        profiles = {name: profile for name, prepared in self._data.items() if (profile := prepared.profile())}
        model = self.run.model_folder(result.best_epoch)
        return self._registry.promote(decision, model, self._version(result), profiles)

    def _ruling(
        self, result: TrainResult, challenger: Mapping[str, TaskFindings], champion: Mapping[str, TaskFindings]
    ) -> Ruling:
        for number in sorted(self._registry.withdrawn):
            if self._registry.promotions[number].weights_sha256 == result.weights_sha256:
                return Ruling(False, f"It has the very weights of version {number}, which was rolled back.")
        return rule_on(challenger, champion, self._config)

    def _version(self, result: TrainResult) -> Version:
        features = {name: prepared.index().task.features for name, prepared in self._data.items()}
        own_keys = {name: HoldoutKey.of(each) for name, each in features.items() if isinstance(each, Features)}
        return Version(
            number=self._registry.next_number,
            parent=self._against,
            warm_start=bool(self._warm_start),
            data_fingerprint=self._fingerprints.data,
            config=redacted_within(self._config.model_dump(mode="json")),
            result=result,
            libraries=library_versions(),
            holdout_keys=own_keys | self._keys,
        )
