"""The files of `shardfit demo`."""

from pathlib import Path

from sklearn.datasets import load_digits

from shardfit.configs.errors import InputError
from shardfit.storage.store import whole_file

_CONFIG = """\
# Handwritten digits of 8 by 8 pixels, by E. Alpaydin and C. Kaynak (UCI), as scikit-learn ships them.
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
    digits = load_digits(as_frame=True).frame.astype(int).rename(columns={"target": "digit"})
    is_test = digits.index % 5 == 4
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
