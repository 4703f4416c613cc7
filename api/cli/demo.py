"""The files of `shardfit demo`."""

from importlib import resources
from pathlib import Path

import pandas as pd

from shardfit.core.errors import InputError
from shardfit.storage.fs.store import whole_file

_ROWS_PER_TEST_ROW = 5
_CONFIG = """\
# Handwritten digits of 8 by 8 pixels, by E. Alpaydin and C. Kaynak (UCI), under CC BY 4.0.
name: digits
tasks:
  digit:
    type: classification
    train: train.csv
    test: test.csv
    target: digit
"""


def write_demo(folder: Path) -> tuple[Path, Path]:
    """Write the files that are not there yet, and return the config and the test file."""
    with resources.files(__package__).joinpath("digits.csv.gz").open("rb") as file:
        digits = pd.read_csv(file, compression="gzip")
    is_test = digits.index % _ROWS_PER_TEST_ROW == _ROWS_PER_TEST_ROW - 1
    contents = {
        "train.csv": digits[~is_test].to_csv(index=False),
        "test.csv": digits[is_test].to_csv(index=False),
        "digits.yaml": _CONFIG,
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            if not (folder / name).exists():
                with whole_file(folder / name) as draft:
                    draft.write_text(content)
    except OSError as error:
        raise InputError(f"Cannot write the demo to {folder}: {error.strerror}. Name another folder.") from error
    return folder / "digits.yaml", folder / "test.csv"
