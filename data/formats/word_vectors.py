"""Streaming a GloVe text file: a word and its numbers on each line."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardfit.configs.reading import ReadConfig
from shardfit.core.errors import InputError
from shardfit.data.tables.table_file import TableFile
from shardfit.storage.fs.sources import Source, find_sources


def find_vectors(location: str) -> Source:
    """Find the one file that model.encoder.vectors names, and refuse a glob that matches several."""
    first, *others = find_sources([location], "model.encoder.vectors")
    if others:
        raise InputError(f"model.encoder.vectors matches {len(others) + 1} files. Name one.")
    return first


@dataclass(frozen=True)
class VectorFile(TableFile):
    format = "GloVe vectors"

    @classmethod
    def at(cls, location: str) -> "VectorFile":
        return cls(find_vectors(location), ReadConfig())

    def vectors(self, wanted: Container[str | None], leading: int = 0) -> Iterator[tuple[str, NDArray[np.float32]]]:
        """Yield the first `leading` words, and any later ones that are wanted, each with its vector."""
        size = 0
        with self.open_text() as text:
            for number, line in enumerate(text, start=1):
                fields = line.rstrip("\r\n ").split(" ")
                # word2vec's text files start with their two dimensions.
                if fields == [""] or (number == 1 and len(fields) == 2 and all(map(str.isdigit, fields))):
                    continue
                size = size or len(fields) - 1
                # A few words of the published files hold spaces.
                word = " ".join(fields[: max(len(fields) - size, 1)])
                leading -= 1
                if leading >= 0 or word in wanted:
                    yield word, self._parse(number, fields[1:][-size:], size)
        if not size:
            raise InputError(
                f"{self} holds no word vectors. Give a text file with a word and its numbers on each line."
            )

    def _parse(self, line: int, fields: list[str], size: int) -> NDArray[np.float32]:
        """Parse a line's fields as a vector of `size` finite numbers, or raise an error that names the line."""
        fault = InputError(f"{self}, line {line} is not a word followed by {size or 'its'} numbers. Fix or remove it.")
        try:
            vector = np.array(fields, dtype=np.float32)
        except ValueError as error:
            raise fault from error
        if not size or len(vector) != size or not np.isfinite(vector).all():
            raise fault
        return vector
