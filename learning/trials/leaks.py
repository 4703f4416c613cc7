"""Probes for leaks between training and dev items. An item must be the same whichever other files come with it."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from shardfit.core.errors import InputError
from shardfit.learning.modules.items import Items, Positions, array_of, key_of
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.state import name_of
from shardfit.learning.runtime.trees import leaves_of

_TRIED_ITEMS = 8
_START_BYTES = 4096
_FIX = "Learn any vocabulary, classes or scaling in prepare(files, previous), whose result __init__ gets."


def name_the_bad_file(learner: ModuleLearner, files: Sequence[Path]) -> None:
    """After a dataset has failed, bisect its files and raise the error of the one that fails alone.

    If no half fails without the other, no single file is at fault, and it returns.
    """
    while len(files) > 1:
        halves = files[: len(files) // 2], files[len(files) // 2 :]
        failing = [half for half in halves if _items(learner, *half) is None]
        if len(failing) != 1:
            return
        files = failing[0]
    learner.dataset(files, train=False)


def check_loading_sets_nothing(learner: ModuleLearner) -> None:
    """Refuse a module whose attributes have changed, though it has only made datasets and batches so far."""
    if changed := learner.state.changed_attributes():
        raise InputError(
            f"The module's dataset or collate sets {name_of(next(iter(changed)))}, which prediction would lack. {_FIX}"
        )


def check_loading_counts_nothing(items: Items) -> None:
    """Refuse a dataset that counts its loads. A counter starts again in each process."""
    numbers = []
    for _ in range(2):
        items.load([0], 0)
        attributes = getattr(items.dataset, "__dict__", {})
        numbers.append({name: repr(each) for name, each in attributes.items() if isinstance(each, int | float)})
    before, after = numbers
    counters = [name for name, each in before.items() if after.get(name) != each]
    if counters:
        raise InputError(
            f"Loading an item changes the dataset's {counters[0]}, so the weights would depend on which process loads "
            "it. Count in the module's after_step. The dataset may read the module's attributes."
        )


def check_files_are_used(learner: ModuleLearner, whole: Items) -> None:
    """Refuse a dataset that has as many items for its first file, and for its last, as for all."""
    alone = (_items(learner, file) for file in (whole.files[0], whole.files[-1]))
    if len(whole.files) > 1 and all(each is not None and len(each) == len(whole) > 1 for each in alone):
        raise InputError(
            f"The module's dataset has {len(whole):,} items for one file as for all, so dev items would be trained on. "
            "Read only the files that it is given."
        )


def check_same_order(trained: Items, keys: Positions, *, draws_differ: bool) -> None:
    """Refuse a dataset whose order depends on `train`, since items are held out by their places.

    `trained` is the dataset with train=True, and `keys` are the hashes of its items with train=False. An item that
    differs from the one at its place, but equals one elsewhere, has been moved. `draws_differ` says that making the two
    datasets drew different random numbers, which is refused too.
    """
    places = np.linspace(0, len(keys) - 1, _TRIED_ITEMS).astype(int)
    own = trained.at(places).keys()
    if draws_differ or np.isin(own[own != keys[places]], keys).any():
        raise InputError(
            "The module's dataset is shuffled or drawn differently when train is true, so dev items would be trained "
            "on. Return the same item for the same index. To draw some more often, add weights(self, dataset)."
        )


def depends_on_folders(learner: ModuleLearner, whole: Items) -> bool:
    """Tell whether the dataset numbers its classes by the folders that it is given, as ImageFolder does.

    Raise if an item depends in any other way on the data that comes with it.
    """
    first = whole.files[0]
    last = whole.files[-1]
    if first == last and _changes_with_its_rest(learner, whole):
        raise InputError(
            f"The first items of {first.name} change with the rest of that file, so other files would be encoded "
            f"differently. {_FIX}"
        )
    if first == last or not _changes_beside(learner, first, last):
        return False
    neighbour = next((each for each in whole.files[1:] if each.parent == first.parent), None)
    if first.parent != last.parent and neighbour and not _changes_beside(learner, first, neighbour):
        return True
    raise InputError(
        f"The items of {first.name} change when the dataset is also given {last.name}, so they would differ between "
        f"training, dev and prediction. {_FIX}"
    )


def is_labelled_by_folder(learner: ModuleLearner, files: Sequence[Path]) -> bool:
    """Whether an item's numbers change when its file is linked into the folder of another class."""
    first = files[0]
    last = files[-1]
    with tempfile.TemporaryDirectory() as scratch, suppress(InputError):
        moved = Path(scratch, last.parent.name, first.name)
        moved.parent.mkdir(exist_ok=True)
        moved.symlink_to(first)
        if first.parent.name == last.parent.name:
            return False
        own = _items(learner, first)
        if not own:
            return False
        other = _items(learner, moved)
        if other:
            # An item may hold its path too, so only its numbers are compared.
            return _numbers_key(own) != _numbers_key(other)
    return False


def _changes_beside(learner: ModuleLearner, *pair: Path) -> bool:
    """Whether an item that a file gives alone is gone when the dataset is given the `pair` of files together.

    If the two files give two items in all, each file's item is tried. Otherwise only the first file's first item is.
    """
    both = _items(learner, *pair)
    # A dataset may need its files in pairs, as an image and its mask. Then this test cannot tell.
    alone = [_items(learner, each) for each in pair]
    if not both:
        return False
    if len(both) != len(pair):
        # Items of the second file may be cut at other places once the first comes before it.
        alone = alone[:1]
    return any(own and _lacks(both, own.at([0])) for own in alone)


def _changes_with_its_rest(learner: ModuleLearner, whole: Items) -> bool:
    """Whether a file's first items change when the file is cut short. It must be one that can be cut at a line."""
    first = whole.files[0]
    with first.open("rb") as file, tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, first.parent.name, first.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.read(_START_BYTES) + file.readline(_START_BYTES))
        start = _items(learner, path)
        return bool(start and 1 < len(start) < len(whole) and _lacks(whole, start.sample(_TRIED_ITEMS)))


def _lacks(whole: Items, part: Items) -> bool:
    """Tell whether `whole` has none of the items of `part`.

    Items that differ under another seed prove nothing, and give False. So do items that fail to load.
    """
    with suppress(InputError):
        wanted = {key_of(part.load([place], 0)) for place in range(len(part))}
        is_steady = wanted == {key_of(part.load([place], 1)) for place in range(len(part))}
        return is_steady and not any(key_of(whole.load([place], None)) in wanted for place in range(len(whole)))
    return False


def _numbers_key(items: Items) -> int:
    """Hash the numbers in the first item."""
    return key_of([leaf for _, leaf in leaves_of(items.load([0], 0)) if array_of(leaf) is not None])


def _items(learner: ModuleLearner, *files: Path) -> Items | None:
    """Make the dataset of these files, or return None if the module refuses them."""
    with suppress(InputError):
        return Items(learner.dataset(files, train=False))
    return None
