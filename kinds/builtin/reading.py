"""Read a built-in task's files into typed rows, and say what tells those rows apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from shardfit.configs.schema import Config
from shardfit.configs.task import AUTO, TaskConfig
from shardfit.core.errors import InputError, NoRowsError
from shardfit.data.columns.data_warnings import DataWarnings
from shardfit.data.columns.layout import Layout
from shardfit.data.datasets.identity import inherited_schema
from shardfit.data.datasets.task_files import FileIds, TaskFiles
from shardfit.data.rows.ages import Timeline
from shardfit.data.rows.disk_array import DiskArray, Places, copy_numbers, count_rows, fill_missing, mapped_rows
from shardfit.data.rows.holdout import keeping_every_class
from shardfit.data.rows.keyed_rows import RowBlocks, RowSource
from shardfit.data.rows.keying import FoundRows
from shardfit.data.rows.matching import IdTrust, RowId
from shardfit.data.rows.moved_values import with_simplified_texts
from shardfit.data.rows.packed_numbers import unpacked
from shardfit.data.rows.spill import RowsSpill
from shardfit.data.rows.time_order import order_of_arrival
from shardfit.data.rows.values import HASHED, TIME, Hashes, RowValues, rehashed
from shardfit.data.tables.table_file import TableFile
from shardfit.kinds.builtin.conversion import Conversion
from shardfit.kinds.builtin.corpora import Corpus
from shardfit.kinds.builtin.cut_labels import refuse_a_cut_label
from shardfit.kinds.builtin.groups import choose_group
from shardfit.kinds.builtin.parsed_files import ParsedSegment, ParsedSplit
from shardfit.kinds.builtin.typed_rows import Columns, Parsed, SplitRows, TypedRows, without_holdout_columns
from shardfit.learning.inputs.number_matrix import NUMBERS, number_matrix
from shardfit.learning.profiles.profiles import TARGET
from shardfit.learning.targets.row_weights import WEIGHT
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.store import Store

# Holding out all copies of a common row, as in a table of a few categories, would hide that case. So from this many
# copies on, each is a row of its own.
_COPIES_KEPT_TOGETHER = 16


def read_task(config: Config, files: TaskFiles, ids: FileIds, champions_ids: Sequence[str]) -> FoundRows:
    """Read a task's files into stored, typed rows. A file that was parsed in the same way before is not parsed again.

    The training files are summarized first, which decides how every split is read. The champion ignored the columns
    `champions_ids` as ids.
    """
    home = Store(config.store) / config.name
    inherited = inherited_schema(config, files.name)
    new_corpus = partial(files.config.kind.inputs.load("corpus"), config, files, inherited, champions_ids)
    corpus: Corpus = new_corpus()
    segments: dict[str, dict[str, ParsedSegment]] = {}
    order: dict[str, list[ParsedSegment]] = {}
    with RowsSpill() as spill:

        def split_of(split: str) -> ParsedSplit:
            """Open a split's files for parsing. Only those of train have their columns summarized."""
            named = list(zip(map(digest, ids[split]), files.splits[split], strict=True))
            return ParsedSplit(home, named, corpus, spill, surveyed=split == "train")

        def store(split: str, parsed: ParsedSplit, conversion: Conversion) -> None:
            """Convert and store a split's files, and note its segments by name and in order."""
            stored = list(parsed.segments(conversion, corpus.ignored_ids))
            segments[split] = dict(stored)
            order[split] = [segment for _, segment in stored]

        training = split_of("train")
        summaries = training.survey()
        if summaries and not any(summary.rows for summary in summaries.values()):
            raise NoRowsError(f"{files.splits['train'][0]} has no rows of data. Add some.")
        corpus.settle(summaries)
        hidden = [name for name, own in summaries.items() if own.is_masked and name not in corpus.ignored_ids]
        if hidden:
            # They were taken for ids, and now their values are needed.
            training.forget_masked(hidden)
            corpus = new_corpus()
            corpus.settle(training.survey())
        layout = corpus.layout
        labels = summaries.get(layout.target_column)
        if labels and not files.config.kind.predicts_numbers:
            refuse_a_cut_label(labels.words.counts, files.splits["train"])
        # The codes of inputs grow with the data, so they are applied when the stored rows are read.
        target_codes = {name: own for name, own in layout.codes.items() if name == layout.target_column}
        conversion = Conversion(replace(layout, codes=target_codes), corpus.hashed_columns, corpus.time_layout)
        store("train", training, conversion)
        notices = [*corpus.notices, *_remarks("train", files.splits["train"], order["train"])]
        limits = partial(_clipping_limits, RowBlocks.of(home), order["train"], layout.numbers)
        for split in sorted(files.splits.keys() - {"train"}):
            store(split, split_of(split), replace(conversion, time_layout=None, limits=limits))
            notices += _remarks(split, files.splits[split], order[split])
    parsed = _describe_splits(files, corpus, order, RowBlocks.of(home), notices)
    return _found_rows(TypedRows(RowBlocks.of(home), parsed), files, corpus, segments)


def _describe_splits(
    files: TaskFiles,
    corpus: Corpus,
    segments: Mapping[str, Sequence[ParsedSegment]],
    blocks: RowBlocks,
    notices: Sequence[str],
) -> Parsed:
    """Make the record of what parsing gave: the columns, and each split's stored rows, from its `segments` in order."""
    layout = corpus.layout
    first = next(file.remarks for segment in segments["train"] for file in segment.files if file.remarks.rows)
    coded = [name for name in layout.categories if layout.codes.get(name)]
    return Parsed(
        columns=Columns.of(layout),
        splits={split: _split_rows(own, blocks) for split, own in segments.items()},
        codes={name: layout.codes[name] for name in coded if name not in layout.readings.forms_by_name},
        ids=corpus.ignored_ids,
        writes_lists=first.writes_lists,
        notices=notices,
        file_order=file_order(files),
    )


def file_order(files: TaskFiles) -> tuple[int, ...]:
    """List the training files' positions, oldest first by their names, or nothing if they are in that order."""
    return order_of_arrival([file.source.path for file in files.splits["train"]])


def _found_rows(
    typed: TypedRows, files: TaskFiles, corpus: Corpus, segments: Mapping[str, Mapping[str, ParsedSegment]]
) -> FoundRows:
    """Gather what is needed to split the rows and to pair them with another night's: hashes, ids, groups and times.

    A row's draw is the hash of its inputs, which decides if it is held out, and its copies share a hash of all cells.
    `correction` adjusts that holdout so that training keeps every class. Without a time, age goes by order of arrival.
    """
    task = files.config
    count = typed.count("train")
    group = choose_group(typed, corpus.id_columns, files) if task.holds_rows_out else None
    typed = _with_compared_columns(typed, corpus.layout, task, group)
    values = typed.values()
    draws, copies = _draws_and_copies(values, corpus.layout)
    if texts := corpus.layout.converted_texts:
        # A text in another spelling repeats its original.
        _, copies = _draws_and_copies(with_simplified_texts(values, texts), corpus.layout)
    groups = None
    if group:
        groups = _group_hashes(typed, group, draws.head(count), files.key)
    time = task.time_column
    notices = []
    if task.time == AUTO and task.holds_rows_out:
        time = typed.ordering_date()
        if time:
            notices.append(
                f"The rows follow {time!r}, so the newest are held out, and the dev scores are for later rows. To "
                f"hold rows out at random, set {files.key}.time to null."
            )
    timeline = _timeline(typed, task, corpus, time)
    times = timeline.moments if time and timeline else None
    correction = None
    if not task.kind.predicts_numbers:
        correction = keeping_every_class(lambda: (table[TARGET] for table in typed.tables("train")))
    row_ids = [RowId([HASHED + name], IdTrust.CHECKED) for name in corpus.key_columns]
    if task.key:
        row_ids = [RowId([HASHED + name for name in task.key], IdTrust.FULL)]
    source = _row_source(typed, corpus, segments)
    found = FoundRows(values, count, draws, copies, source, row_ids, group, groups, time, times, correction)
    return replace(found, notices=notices, timeline=timeline, order=None if timeline else typed.order())


def _group_hashes(typed: TypedRows, group: str, own_hashes: DiskArray, key: str) -> DiskArray:
    """Hash each training row's group. A row that has no value takes its own hash, and so is a group by itself."""
    groups = fill_missing(_column(typed, HASHED + group, np.uint64), own_hashes)
    if not count_rows(lambda hashes: hashes != groups[:1], groups):
        raise InputError(
            f"{key}.group is {group!r}, which has one value in all rows, so none can be held out. Name another "
            "column, or remove the key."
        )
    return groups


def _row_source(typed: TypedRows, corpus: Corpus, segments: Mapping[str, Mapping[str, ParsedSegment]]) -> RowSource:
    """Describe the typed rows, and name the segments and blocks that the store must keep for them."""
    stored = {name: segment for split in segments.values() for name, segment in split.items()}
    blocks = [block for segment in stored.values() for block in segment.blocks]
    blocks += [split.files for split in typed.parsed.splits.values()]
    return RowSource(
        described=typed.parsed.model_dump(mode="json"),
        blocks=[block.name for block in blocks],
        segments=list(stored),
        left_out=corpus.former_ids,
    )


def _timeline(typed: TypedRows, task: TaskConfig, corpus: Corpus, time: str | None) -> Timeline | None:
    """Give each row's time, from which its age follows, or return None if there is no `time` column.

    If the task's time is auto and it holds no rows out, no column has been chosen yet. A `window` or a half-life still
    needs ages, so the first date column that the rows are sorted by is taken.
    """
    if task.time == AUTO and not task.holds_rows_out and (task.window or task.fixed_half_life):
        time = typed.ordering_date()
    if not time:
        return None
    are_dates = corpus.time_layout is None or bool(corpus.time_layout.readings.dates)
    return Timeline(typed.times(time), time, are_dates)


def _with_compared_columns(typed: TypedRows, layout: Layout, task: TaskConfig, group: str | None) -> TypedRows:
    """Record the columns by which two rows are equal, with the user's names for them.

    Those are the inputs, the target, the weight, the group and the time.
    """
    first = without_holdout_columns(next(typed.tables("train")))
    compared = [*layout.numbers, *(name for name in first.column_names if name != NUMBERS)]
    titles = {part: column.name for column in layout.readings.dates for part in column.parts}
    titles[TARGET] = layout.target_column
    if task.sole_text:
        titles["text"] = task.sole_text
    if task.row_weight:
        titles[WEIGHT] = task.row_weight
    for name, column in ((group, f"{HASHED}{group}"), (task.time_column, TIME)):
        if name and name not in layout.input_columns:
            compared.append(column)
            titles[column] = name
    return replace(typed, parsed=typed.parsed.model_copy(update={"compared": tuple(compared), "titles": titles}))


def _draws_and_copies(values: RowValues, layout: Layout) -> tuple[DiskArray, DiskArray]:
    """Hash each row twice: by its inputs, which decides if it is held out, and by all its cells, to find its copies.

    Neither hash depends on the row's position, the file's format or the seed.
    """
    drawn = set(layout.identifying_columns)
    is_drawn = np.array([name in drawn for name in (*values.numbers, *values.others)])
    inputs = DiskArray(values.rows, np.uint64)
    rest = DiskArray(values.rows, np.uint64)
    start = 0
    for cells in values.cell_hashes():
        span = slice(start, start + len(cells))
        others = cells[:, ~is_drawn].sum(axis=1)
        inputs[span] = cells.sum(axis=1) - others
        rest[span] = others
        start = span.stop
    draws = draws_of(inputs)
    return draws, mapped_rows(lambda own, others: rehashed(own + others), draws, rest)


def draws_of(hashes: DiskArray) -> DiskArray:
    """Turn rows' hashes into those that decide which rows are held out.

    Equal rows have equal `hashes`. The first few copies of a row share a result, and so stay in one split. Each later
    copy gets its own, since holding out every copy of a common row would hide that case from training.
    """

    def draw(own: Hashes, copy: Places) -> Hashes:
        """Hash the rows again, with the number of the `copy` mixed in once that is high."""
        return rehashed(own + np.where(copy < _COPIES_KEPT_TOGETHER, 0, copy).astype(np.uint64))

    return mapped_rows(draw, hashes, copy_numbers(hashes))


def _column(typed: TypedRows, name: str, kind: DTypeLike) -> DiskArray:
    """Read one column of the training files' typed rows."""
    return DiskArray.of((table[name].to_numpy() for table in typed.tables("train")), typed.count("train"), kind)


def _split_rows(segments: Sequence[ParsedSegment], blocks: RowBlocks) -> SplitRows:
    """List a split's blocks, and store how many rows each of its files has."""
    remarks = [file.remarks for segment in segments for file in segment.files]
    counts = {"rows": [each.rows for each in remarks], "unlabelled": [each.unlabelled_rows for each in remarks]}
    return SplitRows(
        tables=[block for segment in segments for block in segment.tables],
        rows=sum(counts["rows"]),
        unlabelled=sum(counts["unlabelled"]),
        files=blocks.write("files", pa.table(counts)),
    )


def _remarks(split: str, files: Sequence[TableFile], segments: Sequence[ParsedSegment]) -> Iterator[str]:
    """Refuse a split with no labelled row, and say what the user should hear about its files."""
    warnings = DataWarnings()
    for file, parsed in zip(files, (each for segment in segments for each in segment.files), strict=True):
        warnings.add_file(file, parsed.remarks)
    warnings.require_rows()
    warnings.require_labels()
    return (f"In {split}, {sentence}" for sentence in warnings.sentences())


def _clipping_limits(
    blocks: RowBlocks, segments: Sequence[ParsedSegment], names: Sequence[str]
) -> dict[str, tuple[float, float]]:
    """Find where a model of these rows would clip each number: one width of their range beyond it."""
    lows = np.full(len(names), np.inf)
    highs = -lows
    for segment in segments:
        for block in segment.tables:
            matrix = number_matrix(unpacked(blocks.read(block)))
            lows = np.fmin(lows, np.fmin.reduce(matrix))
            highs = np.fmax(highs, np.fmax.reduce(matrix))
    ranges = zip(names, lows.tolist(), highs.tolist(), strict=True)
    return {name: (2 * low - high, 2 * high - low) for name, low, high in ranges if low < high}
