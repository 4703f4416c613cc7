"""Typed rows in the store, under their files' hashes and the way they were read, so that a file is parsed only once.

Small files are packed into segments. The files' hashes decide where a segment ends, so a new or a lost file leaves the
other segments as they are. One that changes is put together from the old ones, and only new files are parsed for it.
"""

from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
from pydantic import ConfigDict, TypeAdapter

from shardfit.core.errors import DamageError
from shardfit.core.overlap import overlapped
from shardfit.core.records import Record
from shardfit.data.columns.column_counts import survey
from shardfit.data.columns.data_warnings import FileRemarks
from shardfit.data.columns.masking import masked, merged
from shardfit.data.columns.type_inference import ColumnSummary
from shardfit.data.rows.keyed_rows import ROWS, RowBlocks
from shardfit.data.rows.packed_numbers import packed, unpacked
from shardfit.data.rows.spill import RowsSpill, in_blocks
from shardfit.data.rows.sweeping import PARSED
from shardfit.data.tables.table_file import TableFile
from shardfit.data.values.rows import Rows, rows_per_block
from shardfit.kinds.builtin.conversion import Conversion
from shardfit.kinds.builtin.corpora import Corpus
from shardfit.storage.fs.blocks import Block
from shardfit.storage.fs.json_records import RELEASE, digest, pack_record, read_record
from shardfit.storage.fs.store import Store

# The mean size of the files in a segment. A file of this size has one to itself.
_SEGMENT_BYTES = 512 << 10
# A file that grows at its end shares all its blocks but the last with the night before.
_MOST_BLOCK_ROWS = 1 << 14

Summaries = dict[str, ColumnSummary]
_SUMMARIES = TypeAdapter(Summaries, config=ConfigDict(ser_json_inf_nan="constants"))


class ParsedFile(Record):
    """One file of a segment. `id` is a hash of its format, its content and the columns that its folders add."""

    id: str
    remarks: FileRemarks


class ParsedSegment(Record):
    """The typed rows of some files, as blocks.

    Training files also have a `summary` of their columns, and if there are several, one for `each_file`. In those, the
    `masked` columns have stand-ins for their values.
    """

    files: tuple[ParsedFile, ...]
    tables: tuple[Block, ...]
    summary: Block | None
    each_file: Block | None
    masked: tuple[str, ...] = ()

    @property
    def blocks(self) -> list[Block]:
        """All stored blocks that these files' rows and summaries lie in."""
        return [*self.tables, *filter(None, [self.summary, self.each_file])]


@dataclass(frozen=True)
class _SurveyedFile:
    """A file that has been split into cells and surveyed, but not converted."""

    summaries: Summaries
    blocks: list[int]
    empty_rows: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _FileGroup:
    """The files of one segment, by id."""

    files: Sequence[tuple[str, TableFile]]

    @cached_property
    def name(self) -> str:
        """A hash of the files' ids, which is part of the name that their rows are stored under."""
        return digest([file_id for file_id, _ in self.files])


class ParsedSplit:
    """One split's files. Call `survey` if they are for training, and then `segments` with the settled corpus."""

    def __init__(
        self, home: Store, files: Sequence[tuple[str, TableFile]], corpus: Corpus, spill: RowsSpill, *, surveyed: bool
    ) -> None:
        """List what the store already has of files that were read with these settings.

        `files` pairs each file with its id. If they are `surveyed`, their columns are summarized too, and their cells
        wait in the scratch file `spill`.
        """
        self._folder = home / ROWS / PARSED
        self._blocks = RowBlocks.of(home)
        self._corpus = corpus
        self._spill = spill
        self._columns = corpus.columns_to_survey if surveyed else []
        self._groups = _grouped(files)
        first = files[0][1]
        settings = corpus.layout.settings.model_dump(mode="json")
        reading = [RELEASE, settings, sorted(set(first.wanted)), first.ignored, self._columns]
        self._prefix = digest([reading, surveyed])
        self._names = [
            name for name in self._folder.names() if name.startswith(self._prefix) and name.endswith(".json")
        ]
        self._loaded: dict[str, ParsedSegment | None] = {}
        # By id, the files whose cells lie in the scratch file.
        self._raw: dict[str, _SurveyedFile] = {}
        self._is_surveyed = surveyed

    def forget_masked(self, columns: Collection[str]) -> None:
        """Have files parsed again whose stored summaries hide the values of any of these columns.

        A column's values are hidden, or masked, while it is taken for an id.
        """
        for name in self._names:
            segment = self._load(name)
            if segment and not set(segment.masked).isdisjoint(columns):
                self._loaded[name] = None

    def survey(self) -> Summaries:
        """Summarize what the columns hold over all files, from stored summaries where there are any."""
        total = self._blank_summaries()
        for group in self._groups:
            segments = map(self._load, self._names_by_group.get(group.name, ()))
            stored = next(filter(None, segments), None)
            if stored and stored.summary:
                _merge_into(total, self._read_summaries(stored.summary)[0])
            else:
                _merge_into(total, self._merged(self._summaries_of(group)))
        return total

    def segments(self, convert: Conversion, ids: Sequence[str]) -> Iterator[tuple[str, ParsedSegment]]:
        """Yield the name and the record of each segment: the converted rows of a group of files.

        One that the store lacks is built and stored first. Its summaries hide the values of the columns in `ids`.
        """
        for group in self._groups:
            name = f"{self._prefix}-{group.name}-{convert.fingerprint}.json"
            is_stored = name in self._names_by_group.get(group.name, ())
            segment = self._load(name) if is_stored else None
            if segment is None:
                segment = self._build(group, convert, ids)
                self._folder.write(name, pack_record(segment))
            yield name, segment

    def _build(self, group: _FileGroup, convert: Conversion, ids: Sequence[str]) -> ParsedSegment:
        """Store the converted rows of a group of files, with any summaries of its columns, and return their record.

        A file's rows are copied from an older segment that has them, or else converted.
        """
        parsed: list[ParsedFile] = []
        old_tables: dict[str, pa.Table] = {}

        def tables() -> Iterator[pa.Table]:
            """Yield each file's rows, copied from a stored segment or else converted, and note the file in `parsed`."""
            for file_id, file in group.files:
                holding = self._find_in_a_segment(file_id, convert.fingerprint)
                if holding is None:
                    remarks = yield from self._convert(file_id, file, convert)
                    parsed.append(ParsedFile(id=file_id, remarks=remarks))
                    continue
                name, holder, place = holding
                parsed.append(holder.files[place])
                rows = holder.files[place].remarks.rows
                if not rows:
                    continue
                if name not in old_tables:
                    old_tables[name] = pa.concat_tables(unpacked(self._blocks.read(each)) for each in holder.tables)
                start = sum(each.remarks.rows for each in holder.files[:place])
                yield old_tables[name].slice(start, rows)

        def write(table: pa.Table) -> Block:
            return self._blocks.write("rows", packed(table.combine_chunks()))

        size = min(_MOST_BLOCK_ROWS, rows_per_block(len(convert.layout.numbers)))
        cut = in_blocks(tables(), size, convert.layout.converted_texts)
        blocks = tuple(overlapped(write, cut, threads=2))
        if not self._is_surveyed:
            return ParsedSegment(files=parsed, tables=blocks, summary=None, each_file=None)
        summaries = [own | {name: masked(own[name]) for name in ids} for own in self._summaries_of(group)]
        each_file = self._write_summaries(summaries) if len(summaries) > 1 else None
        total = self._merged(summaries)
        return ParsedSegment(
            files=parsed,
            tables=blocks,
            summary=self._write_summaries([total]),
            each_file=each_file,
            masked=[name for name, column in total.items() if column.is_masked],
        )

    def _convert(self, file_id: str, file: TableFile, convert: Conversion) -> Generator[pa.Table, None, FileRemarks]:
        """Convert a file's rows, from the scratch file if the survey has split them into cells already."""
        raw = self._raw.get(file_id)
        if raw is None:
            return (yield from convert.file(file.blocks()))
        remarks = yield from convert.file(self._spill.blocks(raw.blocks))
        return remarks.model_copy(update={"empty_rows": raw.empty_rows, "notes": raw.notes})

    def _summaries_of(self, group: _FileGroup) -> list[Summaries]:
        """Summarize the columns of each file of a group. Only a file that has no stored summary is parsed."""
        found = []
        opened: dict[Block, list[Summaries]] = {}
        for file_id, file in group.files:
            if holding := self._find_in_a_segment(file_id):
                _, holder, place = holding
                if block := holder.each_file or holder.summary:
                    if block not in opened:
                        opened[block] = self._read_summaries(block)
                    found.append(opened[block][place])
                    continue
            if file_id not in self._raw:
                self._raw[file_id] = self._parse(file)
            found.append(self._raw[file_id].summaries)
        return found

    def _parse(self, file: TableFile) -> _SurveyedFile:
        """Split a file into cells, summarize its columns, and keep the cells in the scratch file for converting."""
        summaries = self._blank_summaries()
        blocks = []
        empty_rows = 0
        notes: list[str] = []

        def surveyed(rows: Rows) -> Rows:
            """Add a block's values to the summaries, and pass it on."""
            if len(rows):
                survey(rows, summaries, file.read)
            return rows

        for rows in overlapped(surveyed, file.blocks()):
            empty_rows += rows.empty_rows
            notes += rows.notes
            if len(rows):
                blocks.append(self._spill.add(self._corpus.needed(rows)))
        return _SurveyedFile(summaries, blocks, empty_rows, tuple(notes))

    def _find_in_a_segment(self, file_id: str, fingerprint: str = "") -> tuple[str, ParsedSegment, int] | None:
        """Find a stored segment that has this file, and return its name, itself and the file's place in it.

        A segment holds the parsed rows of a group of files. With the `fingerprint` of a way to convert them, only a
        segment that was converted in that way will do.
        """
        for name, place in self._places_by_file.get(file_id, ()):
            segment = self._load(name)
            if segment and fingerprint in name:
                return name, segment, place
        return None

    @cached_property
    def _places_by_file(self) -> dict[str, list[tuple[str, int]]]:
        """By a file's id, the name of each stored segment that has its rows, and its place among that one's files."""
        places = defaultdict(list)
        for name in self._names:
            if segment := self._load(name):
                for place, file in enumerate(segment.files):
                    places[file.id].append((name, place))
        return places

    @cached_property
    def _names_by_group(self) -> dict[str, list[str]]:
        """By the name of a group of files, those of its stored segments, which are PREFIX-GROUP-CONVERSION.json."""
        names = defaultdict(list)
        for name in self._names:
            names[name.split("-")[1]].append(name)
        return names

    def _load(self, name: str) -> ParsedSegment | None:
        """Read a segment's record, or return None if it is damaged or has lost a block."""
        if name not in self._loaded:
            self._loaded[name] = None
            with suppress(FileNotFoundError, DamageError):
                segment = read_record(self._folder, name, _SEGMENT)
                if self._stored_blocks.issuperset(block.name for block in segment.blocks):
                    self._loaded[name] = segment
        return self._loaded[name]

    @cached_property
    def _stored_blocks(self) -> set[str]:
        """The names of all blocks of rows that the store has."""
        return set(self._blocks.folder.names())

    def _blank_summaries(self) -> Summaries:
        return {name: ColumnSummary(name) for name in self._columns}

    def _merged(self, summaries: Iterable[Summaries]) -> Summaries:
        """Merge the column summaries of several files into one for each column."""
        total = self._blank_summaries()
        for each in summaries:
            _merge_into(total, each)
        return total

    def _write_summaries(self, summaries: Sequence[Summaries]) -> Block:
        """Store column summaries as a block, with a row of JSON for each set of them."""
        dumped = pa.array(map(_SUMMARIES.dump_json, summaries), pa.large_binary())
        return self._blocks.write("columns", pa.table({"summaries": dumped}))

    def _read_summaries(self, block: Block) -> list[Summaries]:
        """Read the sets of column summaries that `_write_summaries` stored."""
        return list(map(_SUMMARIES.validate_json, self._blocks.read(block).column(0).to_pylist()))


_SEGMENT = TypeAdapter(ParsedSegment)


def _merge_into(total: Summaries, later: Summaries) -> None:
    """Add the `later` summary of each column to the one in `total`."""
    for name, summary in total.items():
        total[name] = merged(summary, later[name])


def _grouped(files: Sequence[tuple[str, TableFile]]) -> list[_FileGroup]:
    """Cut the files, given with their ids, into groups whose rows are stored together.

    A large file is a group by itself. A small one ends its group with a chance in proportion to its size, drawn from
    its id, so that adding a file leaves the other groups as they are.
    """
    groups: list[list[tuple[str, TableFile]]] = [[]]
    for file_id, file in files:
        if file.source.size >= _SEGMENT_BYTES:
            groups += [[(file_id, file)], []]
            continue
        groups[-1].append((file_id, file))
        if int(file_id, 16) % _SEGMENT_BYTES < file.source.size:
            groups.append([])
    return [_FileGroup(group) for group in groups if group]
