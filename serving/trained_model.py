"""A trained model, for predicting and scoring. It needs its folder, and neither Prefect nor Dask."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import pyarrow as pa

from shardfit.configs.compute import Device
from shardfit.configs.metric_names import SKILL
from shardfit.configs.retraining import RetrainConfig
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, MisfitError, did_you_mean, listed
from shardfit.data.formats.dicts import Dict
from shardfit.data.formats.frames import FrameTable
from shardfit.data.formats.sentence_files import SentenceFile
from shardfit.data.values.rows import as_written
from shardfit.learning.inputs.number_matrix import with_named_numbers
from shardfit.learning.networks.head_marks import has_marks
from shardfit.learning.networks.network import Factory, Network, checked_factory
from shardfit.learning.profiles.profiles import Profile
from shardfit.learning.runtime.edits import FACTORY, files_read, source_hash
from shardfit.learning.runtime.read_files import hash_files
from shardfit.learning.runtime.user_code import import_function
from shardfit.promotion.batch_checks import BatchChecks
from shardfit.promotion.data_checks import DataChecks
from shardfit.promotion.limits import MANY_ROWS
from shardfit.serving.analysis.reasons import Explainer, check_reasons
from shardfit.serving.analysis.segments import column_names
from shardfit.serving.importance import Explanation, permutation_importance
from shardfit.serving.scorer import Location, Reader, RowScorer, Warn
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.sources import Source
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import StoredModel, load_network, profiles_of, read_description

logger = logging.getLogger("shardfit")


@dataclass(frozen=True)
class ModelAddress:
    """A model folder, and the factory that its user trusts. A factory's name is looked up from `import_path`."""

    folder: Store
    factory: str | Factory | None = None
    import_path: str | None = None
    limits: RetrainConfig = field(default_factory=RetrainConfig)
    # Where a module of type torch is served.
    device: Device = "auto"

    @staticmethod
    def code_named_in(config: Config, stored: StoredModel) -> str | None:
        """Return the name that a config gives for the code which this model needs, if it gives one."""
        return config.model.factory if stored.network.factory == config.model.factory else None

    def open(self, warn: Warn = logger.warning) -> "Model":
        """Load the model. Its warnings go to `warn`.

        Raise MisfitError if the user's factory now builds heads that no longer give the `head_marks`, which are the
        outputs on fixed inputs that were recorded when it was saved.
        """
        stored = read_description(self.folder)
        network = load_network(self.folder, stored, self._trusted_factory(stored.network.factory))
        if not has_marks(network, stored.head_marks):
            raise MisfitError(
                f"The weights in {self.folder} do not fit the factory {stored.network.factory!r}, which no longer "
                "builds the layers that they were trained in. Put its code back as it was, or retrain."
            )
        profiles = profiles_of(self.folder, stored)
        checks = {task: DataChecks(stored.tasks[task], profile, self.limits) for task, profile in profiles.items()}
        return Model(stored, network, warn, checks, profiles)

    def fingerprint(self) -> str:
        """Hash all that predictions and their warnings depend on.

        The weights alone will not do, since the same weights may come with another scaling.
        """
        stored = read_description(self.folder)
        code = None
        if stored.network.factory and isinstance(self.factory, str):
            read = files_read(self.factory, FACTORY, self.import_path)
            code = hash_files(read), source_hash(self.factory, FACTORY, self.import_path)
        profiles = {task: each.model_dump(mode="json") for task, each in profiles_of(self.folder, stored).items()}
        return digest(
            [stored.model_dump(mode="json", exclude={"run"}), code, profiles, self.limits.model_dump(mode="json")]
        )

    def _trusted_factory(self, name: str | None) -> Factory | None:
        """Return the user's function that builds the network, if the model needs one.

        `name` comes from the stored model, and is None for a built-in network. It is never imported, so raise
        InputError if the user gave no factory.
        """
        if name is None:
            return None
        factory = self.factory
        if factory is None:
            raise InputError(
                f"{self.folder} was built by the factory {name!r}, and a stored model never imports code by itself. "
                f"If you trust that code, pass --factory {name}, or factory= in Python."
            )
        if isinstance(factory, str):
            factory = import_function(factory, "factory", self.import_path)
        return checked_factory(factory, name)


class Model:
    """A trained model, as `shardfit.load` returns it.

    `task` may be left out for a model with one task. `read` overrides the stored reading settings, as in
    `["delimiter=;"]`. What is odd about the rows, such as unknown categories or a new unit, gets warnings on the
    `shardfit` logger.

    Example:
        >>> model = shardfit.load("income.yaml")
        >>> model.predict(frame, reasons=3)
        >>> model.evaluate("labelled.csv")
    """

    def __init__(
        self,
        stored: StoredModel,
        network: Network,
        warn: Warn,
        checks: Mapping[str, DataChecks],
        profiles: Mapping[str, Profile],
    ) -> None:
        self._stored = stored
        self.warn = warn
        self._checks = checks
        self._profiles = profiles
        self._explainers: dict[str, Explainer] = {}
        # What the data checks found in the rows of the last prediction.
        self.faults: list[str] = []
        self.network = network
        self._readers: dict[tuple[str, ...], Reader] = {}

    @property
    def name(self) -> str:
        return self._stored.name

    @property
    def tasks(self) -> list[str]:
        return list(self._stored.tasks)

    @property
    def weights_sha256(self) -> str:
        return self._stored.weights_sha256

    def predict(self, frame: pd.DataFrame | Dict | list[Dict], task: str | None = None, *, reasons: int = 0) -> Any:
        """Predict for a frame, a dict or a list of dicts.

        Args:
            frame: The rows. A key that a dict lacks is a missing value. For tagging, a row has a list or a spaced
                string in `tokens`, and for a dual task also `heads`.
            task: The task, if the model has several.
            reasons: For a table, how many of the columns that moved each prediction most to add, with their effects.

        Returns:
            A copy of the frame with `prediction`, and for classes a `probability_LABEL` column each. For a dict or
            a list of dicts, a dict or a list with only those keys.

        Raises:
            InputError: For a bad value. With dicts, it has the `row` and the `column`.

        Example:
            >>> model.predict(frame)["prediction"]
            >>> model.predict({"age": 41, "education": "Masters"})
        """
        if isinstance(frame, Mapping):
            return self._predict_dicts([frame], task, reasons)[0]
        if isinstance(frame, list):
            return self._predict_dicts(frame, task, reasons)
        scorer = self._checking_scorer(task, reasons=reasons)
        table = FrameTable(frame, scorer.inputs, scorer.read)
        scorer.require([table], scorer.inputs)
        added = pa.concat_tables(map(scorer.predict, scorer.cut(table.blocks()))).to_pandas().set_axis(frame.index)
        self._give_warnings(scorer)
        names = names_beside(list(frame.columns), list(added.columns), self.warn)
        return pd.concat([frame.set_axis(names, axis="columns"), added], axis="columns")

    def predict_files(
        self, data: Location | Source, task: str | None = None, read: Sequence[str] = (), *, reasons: int = 0
    ) -> Iterator[pa.Table]:
        """Stream the rows of a file or glob in order, a block at a time, with the columns that `predict` adds.

        Example:
            >>> for table in model.predict_files("new/*.csv"):
            ...     print(table["prediction"].value_counts())
        """
        scorer = self._checking_scorer(task, read, reasons)
        files = scorer.open(data, labelled=False)
        scorer.require(files, scorer.inputs)
        # The columns of all files, each with its spelling in the first header that has it. Absent ones are null.
        columns: dict[str, str] = {}
        for header in (file.header() for file in files):
            for name, written in zip(header.names, header.written, strict=True):
                columns.setdefault(name, written)
        names = None
        for rows in scorer.cut(scorer.warnings.rows(files)):
            added = scorer.predict(rows)
            present = set(rows.table.column_names)
            kept = [as_written(rows.table[name]) if name in present else pa.nulls(len(rows)) for name in columns]
            if names is None:
                names = names_beside(list(columns.values()), added.column_names, self.warn) + added.column_names
            yield pa.table(kept + added.columns, names=names)
        self._give_warnings(scorer)

    def labels_tokens(self, task: str | None = None) -> bool:
        """Tell whether a task labels each token of a sentence."""
        return self._stored.tasks[choose_task(self.tasks, task)].settings.kind.inputs.is_sentence

    def subject(self, task: str | None = None) -> str:
        """Say what a task predicts."""
        task = choose_task(self.tasks, task)
        subject = f"type {self._stored.task_types[task]}"
        schema = self._stored.tasks.get(task)
        if schema and schema.settings.target:
            return f"{subject} for {schema.settings.target!r}"
        return subject

    def check_reasons(self, reasons: int, task: str | None = None) -> None:
        """Refuse a count of reasons that is invalid, or that this task cannot give.

        `reasons` is how many of the columns that moved a prediction most should be named. Only a table has any.
        """
        task = choose_task(self.tasks, task)
        is_table = task in self._stored.tasks and self._stored.tasks[task].settings.kind.inputs.is_table
        check_reasons(reasons, self._stored.task_types[task], is_table=is_table)

    def tag_files(self, data: Location | Source, task: str | None = None, read: Sequence[str] = ()) -> Iterator[str]:
        """Stream the text of CoNLL or plain files, with a predicted label for each token."""
        scorer = self._checking_scorer(task, read)
        for file in scorer.open(data, labelled=False):
            if not isinstance(file, SentenceFile):
                raise InputError("This task labels rows, not tokens. Use predict_files.")
            scorer.require([file], scorer.inputs)
            yield from file.written_with(lambda rows: scorer.predict(rows)["prediction"].to_pylist())
        self._give_warnings(scorer)

    def require_sound_input(self, data: Location | Source, task: str | None = None, read: Sequence[str] = ()) -> None:
        """Refuse files that fail the data checks, without predicting."""
        scorer = self._checking_scorer(task, read)
        files = scorer.open(data, labelled=False)
        scorer.require(files, scorer.inputs)
        for rows in scorer.warnings.rows(files):
            scorer.convert(rows)
        if scorer.checks:
            refuse_faults(scorer.checks.faults())

    def evaluate(
        self,
        data: pd.DataFrame | Location,
        task: str | None = None,
        read: Sequence[str] = (),
        *,
        by: str | Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """Return the metrics on a labelled frame, file or glob.

        `by` names one or more columns, and adds `segments`, as {COLUMN: {VALUE: metrics}}.

        Example:
            >>> model.evaluate("labelled.csv", by="education")["segments"]["education"]
        """
        by = column_names(by)
        scorer = self.scorer(task, read)
        metrics, segments = scorer.evaluate(scorer.open_labelled(data, self.warn, by), by)
        self._give_warnings(scorer)
        return {**metrics, "segments": segments} if by else metrics

    def explain(
        self,
        data: pd.DataFrame | Location,
        task: str | None = None,
        read: Sequence[str] = (),
        *,
        metric: str = SKILL,
        repeats: int = 5,
    ) -> Explanation:
        """Measure how much the metric suffers on a labelled table when each column is shuffled.

        Each is shuffled `repeats` times. A long table is sampled.

        Example:
            >>> for each in model.explain("labelled.csv").columns:
            ...     print(each.column, each.importance)
        """
        scorer = self.scorer(task, read)
        if not scorer.layout.settings.kind.inputs.is_table:
            raise InputError(
                f"explain shuffles the columns of a table, but the task's type is {scorer.layout.settings.type}."
            )
        if repeats < 1:
            raise InputError(f"repeats is {repeats}. Give 1 or more.")
        sample = scorer.sample(scorer.open_labelled(data, self.warn))
        self._give_warnings(scorer)
        if sample.count > len(sample.rows):
            self.warn(f"The columns are shuffled within a random {len(sample.rows):,} of the {sample.count:,} rows.")
        rows = with_named_numbers(sample.rows, scorer.layout.numbers)
        return permutation_importance(self.network, choose_task(self.tasks, task), rows, metric, repeats)

    def check_columns(self, source: Source, task: str | None = None, read: Sequence[str] = ()) -> None:
        """Refuse a file whose header lacks an input."""
        scorer = self.scorer(task, read)
        scorer.require(scorer.open(source, labelled=False), scorer.inputs)

    def _predict_dicts(self, dicts: Sequence[Dict], task: str | None, reasons: int) -> list[dict[str, Any]]:
        """Predict for rows that are dicts, and give any warnings about them."""
        scorer = self._checking_scorer(task, reasons=reasons)
        predictions = scorer.predict_dicts(dicts)
        # On a few rows, the checks of whole columns would cost several times the prediction, and show little.
        self._give_warnings(scorer, checks_columns=len(dicts) >= MANY_ROWS)
        return predictions

    def scorer(self, task: str | None, read: Sequence[str] = ()) -> RowScorer:
        """Make the object that reads and scores one input for a task. Its reader is kept for later calls."""
        task = choose_task(self.tasks, task)
        key = (task, *read)
        if key not in self._readers:
            self._readers[key] = Reader.of(self._stored.tasks[task], read)
        return RowScorer(self._readers[key], self.network, task)

    def _checking_scorer(self, task: str | None, read: Sequence[str] = (), reasons: int = 0) -> RowScorer:
        """Make a scorer for predictions that also runs the data checks on its rows, and adds any `reasons`."""
        task = choose_task(self.tasks, task)
        self.check_reasons(reasons, task)
        scorer = self.scorer(task, read)
        if checks := self._checks.get(task):
            scorer.checks = BatchChecks(checks, scorer.layout.numbers)
        if reasons:
            if task not in self._explainers:
                self._explainers[task] = Explainer(self.network, task, self._profiles[task])
            scorer.explainer = self._explainers[task]
            scorer.reasons = reasons
        return scorer

    def _give_warnings(self, scorer: RowScorer, *, checks_columns: bool = True) -> None:
        """Warn of what the scorer has found in the rows that it read, and keep the failed data checks in `faults`.

        Without `checks_columns`, skip the checks of whole columns, which show little on a few rows.
        """
        self.faults = []
        if scorer.checks and checks_columns:
            self.faults = scorer.checks.faults()
        sentences = list(scorer.warnings.sentences())
        if scorer.checks:
            sentences += scorer.checks.notes()
        for sentence in (*sentences, *self.faults):
            self.warn(sentence)


def refuse_faults(faults: Sequence[str]) -> None:
    """Raise an `InputError` if the data checks found any faults."""
    if faults:
        raise InputError(
            "\n  ".join(["The input looks unlike the model's training data.", *faults])
            + "\nRepair it. If it is right, predict without --strict."
        )


def choose_task(tasks: list[str], task: str | None) -> str:
    """Return the task that was named, or the only one."""
    if task is None and len(tasks) > 1:
        raise InputError(f"The model has the tasks {listed(tasks)}. Name one, with --task or task=.")
    if task is not None and task not in tasks:
        raise InputError(f"The model has no task {task!r}, only {listed(tasks)}.{did_you_mean(task, tasks)}")
    return task or tasks[0]


def names_beside(columns: list[str], added: list[str], warn: Warn) -> list[str]:
    """Return the input's column names, with `input_` before any that an added column takes."""
    names = list(columns)
    for position, name in enumerate(columns):
        if name in added:
            while name in added or name in names:
                name = f"input_{name}"
            warn(f"The input's column {columns[position]!r} is kept as {name!r}.")
            names[position] = name
    return names
