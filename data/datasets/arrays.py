"""The data that a program hands over with a module, as blocks of tensors: arrays, frames, datasets or files."""

import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from shardfit.configs.reading import ReadConfig
from shardfit.core.errors import InputError, listed
from shardfit.core.locations import anchored
from shardfit.data.datasets.task_files import require_columns
from shardfit.data.formats.frames import FrameTable
from shardfit.data.formats.readers import open_tables
from shardfit.data.tables.headers import NAMELESS
from shardfit.data.values.cells import read_cells
from shardfit.data.values.rows import Rows, Table
from shardfit.learning.batching.examples import Examples
from shardfit.storage.fs.sources import Source, find_sources, format_suffix

_BLOCK_BYTES = 4 << 20
_MOST_BLOCK_ROWS = 4096
_KEPT_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_WIDENED_INTEGERS = (torch.uint16, torch.uint32, torch.uint64)

# Inputs, and the targets if they came with them.
_Blocks = Iterator[tuple[Tensor, Tensor | None]]


class Arrays:
    """The inputs and targets that a program gave for one `setting`.

    `targets` is an array, the name of a column or of an array in an .npz file, or the URL of .npy files. `columns` are
    the inputs that a table must have. If they are not given, reading a table sets them.
    """

    def __init__(self, setting: str, inputs: Any, targets: Any = None, columns: Sequence[str] | None = None) -> None:
        if isinstance(inputs, tuple) and len(inputs) == 2 and targets is None:
            inputs, targets = inputs
        self.setting = setting
        self.columns = columns
        self._inputs = inputs
        self._targets = targets

    @property
    def dataset(self) -> Any:
        """The inputs if they are a Dataset, and else None."""
        plain = isinstance(self._inputs, pd.DataFrame | np.ndarray | Tensor | pd.Series | list | str | os.PathLike)
        return None if plain else self._inputs

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Examples:
        """Read a row of the Dataset anew. Its target is the item's own, or else from the targets given apart."""
        inputs, *own = self._item(self.dataset[row])
        target = own[0][0] if own else self._listed_targets[row]
        return {"inputs": inputs[0], "target": target}

    @cached_property
    def _listed_targets(self) -> Any:
        """The targets that were given apart from a Dataset, read once."""
        return self._separate_targets()

    def inputs(self) -> Iterator[Tensor]:
        """Yield the inputs in blocks of rows, all of one shape and type."""
        return (inputs for inputs, _ in self._checked_blocks())

    def examples(self) -> Iterator[Examples]:
        """Yield blocks of inputs with their targets, and refuse data that lacks exactly one target for each row.

        The targets are either the data's `own`, such as a column or a Dataset's pairs, or a `separate` array. Too few
        separate targets are reported only at the end, once the rows are counted.
        """
        separate = self._separate_targets()
        rows = 0
        for inputs, own in self._checked_blocks():
            if own is None and separate is None:
                raise InputError(
                    f"{self.setting} has no targets. Give them, or their column's name, as the second argument."
                )
            if own is not None and separate is not None:
                raise InputError(f"{self.setting} has its own targets. Drop the second argument.")
            targets = own if separate is None else separate[rows : rows + len(inputs)]
            assert targets is not None
            if len(targets) == len(inputs):
                yield {"inputs": inputs, "target": self._finite(targets, "target", rows)}
            rows += len(inputs)
        if separate is not None and len(separate) != rows:
            raise InputError(f"{self.setting} has {rows:,} rows but {len(separate):,} targets. Give one for each row.")

    def _checked_blocks(self) -> _Blocks:
        """Yield the blocks, and refuse rows of several shapes, values that are not finite, and data with no rows."""
        rows = 0
        first = None
        for inputs, targets in self._blocks():
            kind = [(tuple(each.shape[1:]), each.dtype) for each in (inputs, targets) if each is not None]
            first = first or kind
            if kind != first:
                raise InputError(f"{self.setting} has {kind} at row {rows:,}, after {first}. Make all rows alike.")
            if len(inputs):
                yield self._finite(inputs, "input", rows), targets
            rows += len(inputs)
        if not rows:
            raise InputError(f"{self.setting} has no rows. Give some.")

    def _blocks(self) -> _Blocks:
        """Read the inputs by the way that suits their type."""
        data = self._inputs
        if isinstance(data, pd.DataFrame):
            wanted = [str(name).strip() for name in self._wanted(data.columns)]
            return self._of_tables([FrameTable(data, wanted, ReadConfig())])
        if sources := self._sources(data):
            if format_suffix(sources[0].path) in (".npy", ".npz"):
                return (block for source in sources for block in self._of_numpy_file(source))
            return self._of_tables(open_tables(sources, ReadConfig(), wanted=self._wanted(())))
        if isinstance(data, np.ndarray | Tensor | pd.Series | list) and not _lists_pairs(data):
            return self._of_arrays(data)
        is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        # A sparse matrix has a length that raises.
        if isinstance(data, IterableDataset | Mapping) or hasattr(data, "toarray") or not is_indexed:
            raise InputError(
                f"{self.setting} is a {type(data).__name__}. Give a dense array, a tensor, a frame, a URL, or a "
                "Dataset that has a length, such as a DataLoader's .dataset."
            )
        return self._of_dataset(data)

    def _of_arrays(self, inputs: Any, targets: Any = None) -> _Blocks:
        """Cut arrays of inputs, and of any targets, into blocks."""
        if isinstance(inputs, list | pd.Series) or not inputs.ndim:
            inputs = self._tensor(inputs)
        size = _block_rows(self._tensor(inputs[:1]))
        for start in range(0, len(inputs), size):
            rows = slice(start, start + size)
            yield self._tensor(inputs[rows]), None if targets is None else self._tensor(targets[rows])

    def _of_dataset(self, dataset: Any) -> _Blocks:
        """Read a Dataset's items in order, and stack them into blocks."""
        size = _block_rows(self._item(dataset[0])[0]) if len(dataset) else 1
        for start in range(0, len(dataset), size):
            items = [self._item(dataset[row]) for row in range(start, min(start + size, len(dataset)))]
            try:
                inputs, *targets = map(torch.cat, zip(*items, strict=True))
            except (RuntimeError, ValueError) as error:
                raise InputError(
                    f"{self.setting} has items of several shapes, from row {start:,} on. Pad or resize them to one."
                ) from error
            yield inputs, targets[0] if targets else None

    def _item(self, item: Any) -> list[Tensor]:
        """Turn a Dataset's item into tensors of one row: the input, and any target."""
        parts = item if isinstance(item, tuple | list) else [item]
        if len(parts) > 2:
            raise InputError(f"{self.setting} has items of {len(parts)} parts. Give (input, target) pairs.")
        return [self._tensor(part[None] if isinstance(part, Tensor) else [part]) for part in parts]

    def _of_numpy_file(self, source: Source) -> _Blocks:
        """Read an .npy file of inputs, or an .npz file with one array of inputs and perhaps one of targets."""
        arrays = _read_numpy(source)
        if not isinstance(arrays, dict):
            return self._of_arrays(arrays)
        self.columns = self.columns or [name for name in arrays if name != self._target_name]
        if len(self.columns) != 1 or set(self._wanted(arrays)) - arrays.keys():
            raise InputError(
                f"{source} holds {listed(list(arrays))}. Save one array of inputs and one of targets, and give the "
                f"targets' name as the second argument of {self.setting}."
            )
        inputs, *targets = (arrays[name] for name in self._wanted(arrays))
        if targets and len(targets[0]) != len(inputs):
            raise InputError(f"{source} has {len(inputs):,} rows but {len(targets[0]):,} targets. Give one for each.")
        return self._of_arrays(inputs, *targets)

    def _of_tables(self, tables: Sequence[Table]) -> _Blocks:
        """Read tables whose input columns and target all hold numbers.

        If `columns` is not set yet, it becomes the first table's columns but for the target, and a nameless one is
        refused as a saved index. Inputs stay integers only in a frame whose input columns all are.
        """
        target = self._target_name
        known = self.columns
        self.columns = known or [name for name in tables[0].columns() if name != target]
        nameless = [name for name in self.columns if name.startswith(NAMELESS)]
        for table in tables:
            require_columns(str(table), table.columns(), self._wanted(()), "Add or rename it")
            if nameless and not known:
                raise InputError(f"{table} has a column with no name ({nameless[0]}). Save it with index=False.")
        for rows in (rows for table in tables for rows in table.blocks()):
            inputs = np.stack([_numbers(rows, name) for name in self.columns], axis=1)
            are_whole = all(pa.types.is_integer(rows.table[name].type) for name in self.columns)
            if are_whole and isinstance(self._inputs, pd.DataFrame):
                inputs = inputs.astype(np.int64)
            yield self._tensor(inputs), self._tensor(_numbers(rows, target)) if target else None

    def _wanted(self, present: Any) -> list[str]:
        """List the columns to read: the inputs, which by default are all that are `present`, and then the target."""
        target = self._target_name
        inputs = self.columns or [name for name in present if name != target]
        return [*inputs, target] if target else list(inputs)

    @property
    def _target_name(self) -> str | None:
        """The name of the targets' column or array, if they were given by name."""
        is_name = isinstance(self._targets, str) and format_suffix(self._targets) != ".npy"
        return self._targets if is_name else None

    def _separate_targets(self) -> Tensor | None:
        """Read the targets that were given apart from the inputs, as values or as paths of .npy files.

        Return None if there are none, or if they are the name of a column. A list is taken for paths only if every item
        ends in .npy.
        """
        if self._targets is None or self._target_name:
            return None
        are_words = isinstance(self._targets, list) and not all(str(each).endswith(".npy") for each in self._targets)
        sources = [] if are_words else self._sources(self._targets)
        arrays = map(_read_numpy, sources) if sources else [self._targets]
        return torch.cat([self._tensor(each) for each in arrays])

    def _sources(self, data: Any) -> list[Source]:
        """Find the files that the data names, or none if it is no URL or list of them."""
        urls = data if isinstance(data, list) else [data]
        if not all(isinstance(url, str | os.PathLike) for url in urls):
            return []
        return find_sources([anchored(url, Path()) for url in urls], self.setting)

    def _tensor(self, values: Any) -> Tensor:
        """Copy values to the CPU, as float32 or as integers. Bytes stay bytes, so that images take little room."""
        try:
            tensor = values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{self.setting} holds something other than rows of numbers, all of one shape. Number any classes "
                "from 0, encode any text, and give inputs and targets together only as a tuple."
            ) from error
        if not tensor.ndim or tensor.is_complex():
            raise InputError(f"{self.setting} is a {tensor.dtype} of the shape {tuple(tensor.shape)}. Give real rows.")
        if tensor.dtype in _WIDENED_INTEGERS:
            tensor = tensor.long()
        if tensor.dtype not in _KEPT_INTEGERS:
            tensor = tensor.float()
        return tensor.contiguous()

    def _finite(self, values: Tensor, what: str, first_row: int) -> Tensor:
        """Return the values, after refusing any that is missing or infinite."""
        if values.is_floating_point() and not values.isfinite().all():
            row = first_row + int((~values.isfinite()).nonzero()[0, 0])
            raise InputError(
                f"{self.setting} has a missing or infinite {what} in row {row:,}. Fill it, or drop the row."
            )
        return values


def _lists_pairs(data: Any) -> bool:
    """Say whether the data is a list of (input, target) pairs, which counts as a Dataset."""
    first = data[0] if isinstance(data, list) and data else None
    return isinstance(first, tuple) and len(first) == 2 and np.ndim(first[0]) > np.ndim(first[1])


def _block_rows(row: Tensor) -> int:
    """Choose how many rows like this one go into a block."""
    return min(max(_BLOCK_BYTES // max(row.nbytes, 1), 1), _MOST_BLOCK_ROWS)


def _read_numpy(source: Source) -> Any:
    """Read an .npy file as an array, or an .npz file as a dict of arrays."""
    try:
        with source.open() as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{source} holds no arrays of numbers. Write it with numpy.save or numpy.savez.") from error


def _numbers(rows: Rows, name: str) -> Any:
    """Read a column as finite numbers, and refuse any other value."""
    if pa.types.is_boolean(rows.table[name].type) and not rows.table[name].null_count:
        return rows.table[name].to_numpy().astype(np.float64)
    cells = read_cells(rows, name, ReadConfig())
    faulty = np.flatnonzero(~np.isfinite(cells.numbers))
    if faulty.size:
        value = cells.values[faulty[0]].as_py()
        raise InputError(
            f"{rows.place(faulty[0])}: {name!r} is {'missing' if value is None else repr(value)}, but a module takes "
            "only numbers. Encode or fill it, or use a config, whose model.factory gets the columns encoded."
        )
    return cells.numbers
