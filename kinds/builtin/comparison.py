"""The gate's scores for built-in tasks: challenger and champion on the same rows."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from shardfit.core.errors import DamageError, listed
from shardfit.data.datasets.prepared import Prepared
from shardfit.data.datasets.task_files import TaskFiles
from shardfit.data.rows.disk_array import Array, DiskArray, is_among, mapped_rows, selected
from shardfit.data.rows.keyed_rows import KeyedRows, with_their_marks
from shardfit.data.rows.marks import RowMark, has
from shardfit.data.rows.reference import KEY, ReferenceRows
from shardfit.kinds.ancestors import Champion
from shardfit.kinds.builtin.age_weights import LEAST_WEIGHT, OldWeights, own_weights
from shardfit.kinds.builtin.dev_scores import DevRows
from shardfit.kinds.builtin.model_view import ModelInputs
from shardfit.kinds.builtin.typed_rows import TypedRows, without_holdout_columns
from shardfit.kinds.protocol import Challenger, Night, Review
from shardfit.learning.inputs.number_matrix import with_named_numbers
from shardfit.learning.networks.network import Network
from shardfit.learning.profiles.named_rows import encode_inputs, score_rows
from shardfit.learning.profiles.profiles import TARGET
from shardfit.learning.profiles.row_sample import RowSample
from shardfit.learning.targets.base import Target
from shardfit.learning.targets.classes import ClassTarget
from shardfit.learning.targets.row_weights import with_weights
from shardfit.promotion.evidence import Comparison, Paired, TaskEvidence
from shardfit.promotion.folds import FoldScores
from shardfit.promotion.limits import FEWEST_COMPARED_ROWS, MOST_COMPARED_ROWS
from shardfit.promotion.old_rows import OldRows, trace_old_rows
from shardfit.promotion.placeholder_labels import LabelledRows, placeholder_label
from shardfit.promotion.remarks import lacking_outputs, unpredicted_labels
from shardfit.serving.addresses import trusted_address
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import before_refit, read_description


class _Models(NamedTuple):
    """A challenger and a champion, to be scored on the same rows."""

    challenger: Network
    champion: Network


def compare_networks(
    night: Night, files: Mapping[str, TaskFiles], review: Review, challenger: Challenger, device: torch.device
) -> Comparison:
    """Score the challenger and any champion on the same rows, for the gate to decide between them.

    Those are each task's dev rows, its new rows, and the reference rows, which a version keeps out of all training. If
    the champion has trained on the dev rows and the config sets a margin or a gate metric, both models' scores on its
    old held-out rows replace their dev scores. Where it cannot be scored tonight, the dev scores of its promotion
    count.
    """
    config = night.kind.config
    own = {task: found.in_brief() for task, found in challenger.on_dev.items()}
    targets = {task: Prepared.of(data).schema.target for task, data in challenger.data.items()}
    comparison = Comparison(own, dict(own), remarks=list(unpredicted_labels(own, targets)))

    @cache
    def network_in(folder: Store) -> Network:
        return trusted_address(folder, config).open().network.to(device)

    # A refit has trained on the dev rows, so only the reference rows can score it.
    for task, rows in night.rows.items():
        reference = _sample_rows(rows, lambda marks: has(marks, RowMark.REFERENCE), weights=own_weights(rows))
        if len(reference) >= FEWEST_COMPARED_ROWS and challenger.final != challenger.picked:
            comparison.on_own_reference[task] = score_rows(network_in(challenger.final), task, reference).in_brief()
    champion = night.champion
    if champion is None:
        return comparison
    old_tasks = read_description(before_refit(champion.folder)).tasks
    old_targets = {task: old_tasks[old.task].target for task, old in champion.tasks.items()}
    comparison.remarks_on_a_rejection += lacking_outputs(targets, old_targets)
    for task in champion.tasks:
        if night.rows[task].index().changes is None or not review.can_run_champion:
            comparison.champion[task] = champion.dev_scores_at_promotion[task]
            comparison.remarks.append(f"On {task!r} the champion's stored dev scores count.")
            continue
        judge = _Judge(champion, challenger, task, files[task], night.rows[task], network_in)
        judge.add_dev_scores(comparison, targets[task], old_targets[task], config.retrain.segments)
        evidence = judge.evidence()
        comparison.evidence[task] = evidence
        # If an earlier night's decision waits for a drift to be confirmed, compare on the rows that came since.
        marks = night.later_marks(task)
        if marks is not None:
            evidence.later = judge.on_later_rows(marks)
        if task in comparison.champion:
            continue
        if evidence.old is None:
            comparison.champion[task] = champion.dev_scores_at_promotion[task]
            comparison.remarks.append(f"On {task!r} the champion's stored dev scores count.")
        elif config.retrain.margin is not None or config.names_a_gate_metric:
            comparison.challenger[task] = evidence.old.challenger
            comparison.champion[task] = evidence.old.champion
    return comparison


class _Judge:
    """Scores the challenger and the champion on one task.

    A refit is a second training that includes the dev rows. So it is scored only on reference rows, which nothing
    trains on, and the model before it on dev rows.
    """

    def __init__(
        self,
        champion: Champion,
        challenger: Challenger,
        task: str,
        files: TaskFiles,
        rows: KeyedRows,
        network_in: Callable[[Store], Network],
    ) -> None:
        """Load both models twice with `network_in`: as picked on the dev rows, and as they would serve."""
        self._task = task
        self._old = champion.tasks[task]
        self._files = files
        self._rows = rows
        self._typed = TypedRows.of(rows)
        self._inputs = ModelInputs(champion.stored.tasks[self._old.task], files)
        # An incremental update starts from the champion's served weights, which have seen none of its dev rows.
        rival = champion.folder if rows.index().updates else before_refit(champion.folder)
        # The models of the best epoch, and those that would serve. They differ after a refit.
        self._picked = _Models(network_in(challenger.picked), network_in(rival))
        self._final = _Models(network_in(challenger.final), network_in(champion.folder))
        self._is_refitted = challenger.final != challenger.picked

    def add_dev_scores(
        self, comparison: Comparison, target: Target, old_target: Target, segments: Sequence[str]
    ) -> None:
        """Add both models' scores on the dev rows that neither has trained on, if there are enough of those.

        Those rows are marked FAIR, and the models are taken from before any refit. The champion's scores leave out the
        metrics that a change of the target, such as a new label, has made incomparable.
        """
        task = self._task
        counts = self._rows.index().counts
        if counts.fair < max(min(counts.dev, FEWEST_COMPARED_ROWS), 1):
            comparison.notes.append(f"{task}: the champion was trained on the dev rows, so it is not compared on them.")
            return
        comparison.is_before_refit = self._is_refitted
        unseen = DevRows(self._rows, self._files, RowMark.FAIR, segments)
        ours = unseen.score(self._picked.challenger, task)
        theirs = unseen.score(self._picked.champion, self._old.task)
        comparison.breakdowns[task] = unseen.breakdown(ours, theirs)
        found = theirs.evaluation()
        if counts.fair < counts.dev:
            comparison.challenger[task] = ours.evaluation()
        if gained := sorted(set(target.labels) - set(old_target.labels)):
            comparison.notes.append(
                f"{task}: the champion lacks the label {listed(gained)}, and misses every such row."
            )
            # These pass over rows whose label a model lacks, so they would not be on the same rows.
            found = found.without("loss", "auc", "average_precision")
        comparison.champion[task] = found.without(*old_target.metrics_unlike(target))

    def evidence(self) -> TaskEvidence:
        """Compare both models on the champion's old rows and on new ones, for the gate.

        If the challenger has input columns that the champion lacks, also measure what it gains by them.
        """
        evidence = self._evidence_of_old_rows()
        marks = self._rows.marks()
        evidence.new = self._compare((self._picked, self._new_rows(marks, RowMark.FAIR)))
        evidence.new_after_refit = self._on_new_reference_rows(marks)
        evidence.recoded_columns = self._inputs.recoded_columns(self._typed)
        known = self._inputs.layout.input_columns
        evidence.further_columns = [name for name in self._inputs.further_columns(self._typed) if name not in known]
        if evidence.further_columns:
            dev = _sample_rows(self._rows, lambda marks: has(marks, RowMark.DEV))
            hidden = dev.drop_columns(self._typed.parts_of(evidence.further_columns))
            with_them = FoldScores.of(self._picked.challenger, self._task, dev)
            without_them = FoldScores.of(self._picked.challenger, self._task, hidden)
            evidence.without_them = without_them.against(with_them)
        return evidence

    def _evidence_of_old_rows(self) -> TaskEvidence:
        """Find how far the champion's rows have been rewritten, and compare both models on those that it held out.

        Its reference rows, which it never trained on, are also scored with the new rows' dates. A champion of an older
        format has only a sample of its dev rows. With neither, the evidence is empty.
        """
        earlier = self._old.rows
        changes = self._rows.index().changes
        if earlier:
            history = self._history_of(earlier)
            evidence = TaskEvidence(history.rewritten, self._with_common_values(history.text), history.is_replaced)
            reference = self._reference_rows(earlier, history)
            evidence.old = self._on_old_rows(earlier, history, reference)
            evidence.placeholder = self._placeholder_label(reference) if reference else None
            moved = self._with_new_dates(reference) if reference else None
            if moved:
                evidence.old_at_new_dates = self._compare((self._final, moved))
            return evidence
        if self._old.prepared and changes:
            old_rows = changes.unchanged + changes.changed + changes.vanished
            evidence = TaskEvidence(changes.changed / old_rows, f"The rows are {changes}.")
            evidence.old = self._on_old_dev_sample(self._old.prepared)
            return evidence
        return TaskEvidence(0.0, "")

    def _placeholder_label(self, reference: pa.Table) -> str | None:
        """Describe a class label that was rare in the `reference` rows, and now stands for a missing one."""
        # If the newest rows are held out, only a refit has learnt their labels.
        network = self._final.challenger if self._rows.index().time else self._picked.challenger
        target = network.tasks[self._task].target
        if not isinstance(target, ClassTarget):
            return None

        def labelled(rows: pa.Table) -> LabelledRows:
            def probabilities(label: int) -> Array:
                outputs = network.infer(self._task, encode_inputs(network.tasks[self._task], rows))
                return target.finish(outputs)[:, label].numpy()

            return LabelledRows(target.for_scoring(rows[TARGET])["target"].numpy(), probabilities)

        new = self._new_rows(self._rows.marks(), RowMark.FAIR)
        if not len(new):
            return None
        return placeholder_label(labelled(reference), labelled(new), lambda label: listed([target.labels[label]]))

    def _history_of(self, earlier: KeyedRows) -> OldRows:
        """Trace which of the champion's rows have changed, vanished, or only aged out before tonight's first date."""
        time = self._old.time
        if not time:
            return trace_old_rows(earlier, self._rows, order=TypedRows.of(earlier).order())
        start = -np.inf
        if self._rows.index().time == time:
            start = min(block.min() for block in self._typed.times(time).blocks())
        return trace_old_rows(earlier, self._rows, TypedRows.of(earlier).times(time), start)

    def on_later_rows(self, marks: DiskArray) -> list[Paired]:
        """Compare both models on the rows that came after an earlier night's decision was put off for more data.

        `marks` are set only on those rows. Their dev rows score the models from before any refit, and their reference
        rows score a refit. A refit has trained on the dev rows, so if it is no better even there, only that result is
        returned.
        """
        dev = self._new_rows(marks, RowMark.FAIR)
        if self._is_refitted:
            serving = self._compare((self._final, dev))
            if serving and serving.difference.change >= 0:
                return [serving]
        return [each for each in (self._compare((self._picked, dev)), self._on_new_reference_rows(marks)) if each]

    def _on_new_reference_rows(self, marks: DiskArray) -> Paired | None:
        """Compare the models that would serve on new rows that not even a refit trains on. None without a refit."""
        if not self._is_refitted:
            return None
        return self._compare((self._final, self._new_rows(marks, RowMark.REFERENCE)))

    def _new_rows(self, marks: DiskArray, side: RowMark) -> pa.Table:
        """Sample the rows that the champion did not have, and that are held out with the mark `side`."""
        return _sample_rows(self._rows, lambda each: has(each, RowMark.NEW) & has(each, side), marks)

    def _reference_rows(self, earlier: KeyedRows, history: OldRows) -> pa.Table | None:
        """Read the rows that the champion kept out of training, weighted by age, without those that have aged out.

        Return None if they are lost or damaged.
        """
        try:
            stored = ReferenceRows(earlier).read()
        except DamageError:
            return None
        if stored is None:
            return None
        table, _ = stored
        table = ReferenceRows(earlier).without_aged(table, history.is_aged)
        return OldWeights.of(earlier, self._rows).applied_to(table).drop_columns([KEY])

    def _with_new_dates(self, old: pa.Table) -> pa.Table | None:
        """Give old rows the dates of the new rows, or return None if there are no such dates.

        A model may have learnt a fault for the new dates alone. The rows keep their weekday and hour, which their
        labels go with.
        """
        time = self._rows.index().time
        if time is None:
            return None
        dates = {column.name: column for column in self._typed.parsed.columns.readings.dates}
        names = dates[time].parts_of_the_period if time in dates else [time]
        new = _sample_rows(self._rows, lambda marks: has(marks, RowMark.NEW))
        if not (len(new) and set(names) <= set(old.column_names) & set(new.column_names)):
            return None
        new = new.take(np.linspace(0, len(new) - 1, len(old)).astype(int))
        for name in names:
            old = old.set_column(old.column_names.index(name), name, new[name])
        return old

    def _on_old_rows(self, earlier: KeyedRows, history: OldRows, reference: pa.Table | None) -> Paired | None:
        """Compare both models on rows that the champion held out, and that the challenger has not trained on.

        The models that would serve get the `reference` rows, and those before any refit get the champion's other dev
        rows. The latter leave out rows that have aged out, and are skipped if the champion held rows out by time.
        """
        parts = []
        if reference:
            parts.append((self._final, reference))
        if self._old.time:
            # Its dev rows were the newest. How a model does past its last date is too much a matter of luck.
            return self._compare(*parts)
        lineage = earlier.lineage()
        is_trained = is_among(lineage.keys, self._rows.lineage().keys_marked(RowMark.TRAIN | RowMark.INHERITED))
        is_spare = mapped_rows(
            lambda marks, trained, old: has(marks, RowMark.DEV) & ~(has(marks, RowMark.REFERENCE) | trained | old),
            lineage.marks,
            is_trained,
            history.is_aged,
        )
        weights = OldWeights.of(earlier, self._rows).weights
        parts.append((self._picked, _sample_rows(earlier, np.asarray, is_spare, weights)))
        return self._compare(*parts)

    def _on_old_dev_sample(self, prepared: Prepared) -> Paired | None:
        """Compare both models on the champion's stored sample of dev rows, which is all that older formats kept.

        Return None if either holds rows out by time, since the challenger has then trained on them.
        """
        if self._old.time or self._rows.index().time:
            return None
        with suppress(DamageError):
            if rows := prepared.dev_sample():
                return self._compare((self._picked, rows))
        return None

    def _compare(self, *parts: tuple[_Models, pa.Table]) -> Paired | None:
        """Compare a challenger's errors with a champion's, pooled over `parts`, or return None for too few rows.

        Each part is a pair of models with rows that neither has trained on. The metrics are those of the largest part.
        """
        if sum(len(rows) for _, rows in parts) < FEWEST_COMPARED_ROWS:
            return None
        ignored = self._inputs.ignored_inputs
        shown = [(models, rows.drop_columns(ignored & set(rows.column_names))) for models, rows in parts]
        ours = FoldScores(0, [])
        theirs = FoldScores(0, [])
        for (challenger, champion), rows in shown:
            ours += FoldScores.of(challenger, self._task, rows)
            theirs += FoldScores.of(champion, self._old.task, rows)
        # Tallies add up only within one model.
        models, rows = max(shown, key=lambda part: len(part[1]))
        of_challenger = score_rows(models.challenger, self._task, rows).in_brief()
        of_champion = score_rows(models.champion, self._old.task, rows).in_brief()
        return Paired(ours.against(theirs), of_challenger, of_champion)

    def _with_common_values(self, history: str) -> str:
        """Add to the message `history` the value that all changed rows now have in a column, if they share one."""
        changes = self._rows.index().changes
        if not changes or changes.changed < 2:
            return history
        changed = _sample_rows(self._rows, lambda marks: has(marks, RowMark.CHANGED))
        names = {title: name for name, title in self._typed.parsed.titles.items()}
        dates = [each.name for each in self._typed.parsed.columns.readings.dates]
        for title in changes.columns:
            name = names.get(title, title)
            if title in dates or name not in changed.column_names or pa.types.is_nested(changed[name].type):
                continue
            values = changed[name].unique().to_pylist()
            if len(values) == 1:
                history = history.replace(
                    f"{title!r}.", f"{title!r}, which is now {_cell_as_text(values[0])} in all of them."
                )
        return history


def _cell_as_text(value: str | float | None) -> str:
    """Write a cell's value for a message."""
    if value is None or pd.isna(value):
        return "empty"
    return listed([f"{value:g}" if isinstance(value, float) else value])


def _sample_rows(
    rows: KeyedRows,
    is_wanted: Callable[[Array], Array],
    flags: DiskArray | None = None,
    weights: DiskArray | None = None,
) -> pa.Table:
    """Draw a bounded sample of the rows that `is_wanted` picks, with a named column for each number.

    `is_wanted` gets blocks of the rows' marks, or of `flags` if those are given. With `weights` the rows carry those,
    and rows that are too light are left out.
    """
    typed = TypedRows.of(rows)
    wanted = mapped_rows(is_wanted, rows.marks() if flags is None else flags)
    if weights is not None:
        wanted = mapped_rows(lambda own, weight: own & (weight >= LEAST_WEIGHT), wanted, weights)
    tables = typed.where(wanted)
    if weights is not None:
        tables = (with_weights(table, own) for _, table, own in with_their_marks(tables, selected(weights, wanted)))
    sample = RowSample(MOST_COMPARED_ROWS)
    for table in tables:
        sample.add(without_holdout_columns(table))
    return with_named_numbers(sample.rows, typed.parsed.columns.numbers) if sample.count else sample.rows
