"""The gate's scores for built-in tasks: challenger and champion on the same rows."""

import operator
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, reduce
from statistics import fmean

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from shardfit.core.errors import DamageError, listed
from shardfit.data.columns.data_warnings import DataWarnings
from shardfit.data.columns.layout import layout_of
from shardfit.data.datasets.task_files import TaskFiles
from shardfit.data.rows.keyed_rows import KeyedRows, with_their_marks
from shardfit.data.rows.marks import RowMark, has
from shardfit.data.rows.reference import KEY, ReferenceRows
from shardfit.data.rows.spill import bounded_spans, in_blocks
from shardfit.data.values.rows import rows_per_block
from shardfit.kinds.ancestors import Ancestor
from shardfit.kinds.builtin.model_view import ModelInputs
from shardfit.kinds.builtin.typed_rows import TypedRows
from shardfit.kinds.protocol import Challenger, Night, Review
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.networks.network import Network
from shardfit.learning.profiles.named_rows import score_rows
from shardfit.learning.profiles.profiles import Profile
from shardfit.promotion.gate import Comparison, ReferenceScores
from shardfit.promotion.remarks import lacking_outputs, unpredicted_labels
from shardfit.serving.addresses import vouched_for
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import before_refit, read_description, read_profiles

# Where only some of the dev rows are new to the champion, fewer than these decide nothing.
_FEWEST_FAIR_ROWS = 20
# The challenger counts as having the champion's rows if it has this share of them.
_MOST_ROWS = 0.7
# A column's level may move by this factor, as prices do, and still be the same column.
_ORDINARY_CHANGE = 1.5
# Whole numbers below this are counts or grades, which have no level.
_LARGEST_COUNT = 50


def compare_networks(
    night: Night, files: Mapping[str, TaskFiles], review: Review, challenger: Challenger, device: torch.device
) -> Comparison:
    own = {task: found.in_brief() for task, found in challenger.on_dev.items()}
    targets = {task: data.index().task.target for task, data in challenger.data.items()}
    comparison = Comparison(own, dict(own), remarks=list(unpredicted_labels(own, targets)))
    if (champion := night.champion) is None:
        return comparison
    config = night.kind.config

    @cache
    def network_in(folder: Store) -> Network:
        return vouched_for(folder, config).open().network.to(device)

    judged = before_refit(champion.folder)
    old_tasks = read_description(judged).tasks
    old_targets = {task: old_tasks[old.task].target for task, old in champion.tasks.items()}
    comparison.remarks_on_a_rejection += lacking_outputs(targets, old_targets)
    for task, old in champion.tasks.items():
        rows = night.rows[task]
        index = rows.index()
        inputs = ModelInputs(champion.stored.tasks[old.task], files[task])
        comparison.further_columns[task] = [
            name for name in inputs.further_columns(TypedRows.of(rows)) if name not in config.retrain.unchecked
        ]
        if index.changes is None or not review.can_run_champion:
            is_same_data = bool(index.changes and index.changes.unchanged == index.rows)
            if is_same_data or review.can_run_champion:
                comparison.champion[task] = champion.promised[task]
        elif index.counts.fair < max(min(index.counts.dev, _FEWEST_FAIR_ROWS), 1):
            comparison.notes.append(
                f"{task}: the champion was trained on the held-out rows, so it is not compared on them."
            )
        else:
            found = _on_fair_rows(network_in(judged), old.task, files[task], rows)
            if index.counts.fair < index.counts.dev:
                comparison.challenger[task] = _on_fair_rows(network_in(challenger.picked), task, files[task], rows)
            if gained := sorted(set(targets[task].labels) - set(old_targets[task].labels)):
                comparison.notes.append(
                    f"{task}: the champion lacks the label {listed(gained)}, and misses every such row."
                )
                # These pass over rows whose label a model lacks, so they would not be on the same rows.
                found = found.without("loss", "auc", "average_precision")
            comparison.champion[task] = found.without(*old_targets[task].metrics_unlike(targets[task]))
        if (reference := _reference_rows(old)) is not None:
            reference = reference.drop_columns(inputs.ignored_inputs & set(reference.column_names))
            before = champion.profiles()[task]
            now = read_profiles(challenger.final).get(task, before)
            theirs = champion.promised[task]
            if review.can_run_champion:
                theirs = score_rows(network_in(champion.folder if old.rows else judged), old.task, reference)
            kept_rows = index.changes.unchanged + index.changes.changed if index.changes else 0
            comparison.on_reference_rows[task] = ReferenceScores(
                challenger=score_rows(network_in(challenger.final), task, _at_tonights_level(reference, before, now)),
                champion=theirs,
                level=fmean(map(abs, before.target.quantiles or [0])),
                has_its_rows=kept_rows > _MOST_ROWS * champion.version.result.rows[old.task],
            )
    return comparison


def tally_rows(network: Network, task: str, converted: pa.Table) -> Tally:
    schema = network.tasks[task]
    texts = layout_of(schema, schema.settings).converted_texts
    spans = bounded_spans(converted, rows_per_block(schema.target.outputs), texts)
    blocks = (DataWarnings().encode_for_scoring(schema, converted[start:stop]) for start, stop in spans)
    return reduce(operator.add, (network.tally(task, network.infer(task, each), each) for each in blocks))


def _on_fair_rows(network: Network, task: str, files: TaskFiles, rows: KeyedRows) -> TaskEvaluation:
    """Score the dev rows that neither model has trained on."""
    typed = TypedRows.of(rows)
    split = typed.keyed_splits[-1]
    start = typed.count("train") if split == "dev" else 0
    inputs = ModelInputs(network.tasks[task], files)
    blocks = with_their_marks(inputs.tables(typed, split), rows.marks(), start)
    fair = (table.filter(has(marks, RowMark.FAIR)) for _, table, marks in blocks)
    joined = in_blocks(fair, rows_per_block(len(inputs.layout.numbers)), inputs.layout.converted_texts)
    return TaskEvaluation.of(reduce(operator.add, (tally_rows(network, task, each) for each in joined))).in_brief()


def _reference_rows(champion: Ancestor) -> pa.Table | None:
    """A champion from before there were reference rows has a sample of its dev rows."""
    with suppress(DamageError):
        if champion.rows:
            found = ReferenceRows(champion.rows).read()
            return found[0].drop_columns([KEY]) if found else None
        if champion.prepared:
            return champion.prepared.dev_sample()
    return None


def _at_tonights_level(rows: pa.Table, before: Profile, now: Profile) -> pa.Table:
    """Scale each column whose level has moved a little, as that of prices does."""
    for position, name in enumerate(rows.column_names):
        quantiles = [profile.columns[name].quantiles for profile in (before, now) if name in profile.columns]
        if len(quantiles) < 2 or not all(quantiles) or name.endswith(")"):
            continue
        old, new = (float(np.median(np.abs(each))) for each in quantiles)
        is_count = not (np.array(quantiles) % 1).any() and old < _LARGEST_COUNT
        if old / _ORDINARY_CHANGE < new < old * _ORDINARY_CHANGE and not is_count:
            rows = rows.set_column(position, name, pc.multiply(rows[name], new / old))
    return rows
