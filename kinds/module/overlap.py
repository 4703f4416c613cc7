"""Which of tonight's files and items the champion trained on, which it held out, and which came after it."""

from dataclasses import replace

import numpy as np

from shardfit.kinds.module.data import ItemData, Selection
from shardfit.kinds.module.files import StoredFile
from shardfit.learning.modules.traits import folders_of

_NONE = Selection(())


class Overlap:
    """Items are matched by their keys if both nights have them, and otherwise whole files are."""

    def __init__(self, tonight: ItemData, champion: ItemData | None) -> None:
        self._tonight, self._champion, self._now = tonight, champion, tonight.record
        self._before = champion.record.files if champion else {}
        self._files = list(dict.fromkeys((*self._now.files["train"], *self._now.files.get("dev", ()))))
        self._keys, self._held = tonight.keys()
        self._old_keys, self._was_held = champion.keys() if champion else (self._keys[:0], self._held[:0])
        self._are_keyed = bool(len(self._keys) and len(self._old_keys))

    def file_counts(self) -> tuple[int, int]:
        return len(self._now.files["train"]), len(self._before.get("train", ()))

    def lost_classes(self) -> list[str]:
        before, now = (
            folders_of(each.path for each in files) for files in (self._before.get("train", ()), self._files)
        )
        is_class = self._champion and self._champion.record.traits.is_labelled_by_folder
        return sorted(set(before) - set(now)) if is_class else []

    def fair(self) -> Selection:
        """Tonight's dev items that the champion never trained on."""
        dev = self._tonight.selection("dev")
        if self._now.holds_items_out and self._are_keyed:
            return dev
        trained = {*self._marks("train"), *(() if self._now.holds_items_out else _hashes(self._now.files["train"]))}
        unseen = [each for each in dev.files if trained.isdisjoint((each.name, each.sha256))]
        if self._now.holds_items_out:
            return dev if len(unseen) == len(dev.files) else _NONE
        return Selection(unseen)

    def earlier(self, *, fair: bool) -> Selection:
        """What is left of the champion's dev items. If `fair`, only those that the challenger does not train on."""
        if not self._champion:
            return _NONE
        if self._champion.record.holds_items_out:
            was_held = np.isin(self._keys, self._old_keys[self._was_held])
            return Selection(self._now.files["train"], np.flatnonzero(was_held & self._held if fair else was_held))
        if fair and self._now.holds_items_out:
            return _NONE
        offered = {_identity(each): each for each in (self._now.files.get("dev", ()) if fair else self._files)}
        return Selection([offered[_identity(each)] for each in self._before["dev"] if _identity(each) in offered])

    def is_whole(self, earlier: Selection) -> bool:
        if earlier.positions is None:
            return len(earlier.files) == len(self._before["dev"])
        return bool(np.isin(self._old_keys[self._was_held], self._keys[earlier.positions]).all())

    def arrived(self) -> Selection:
        """A new folder may be a new class, which the champion cannot know."""
        if not self._champion or not self._differing():
            return _NONE
        if self._are_keyed:
            return Selection(self._now.files["train"], np.flatnonzero(~np.isin(self._keys, self._old_keys)))
        known = self._marks("train") | self._marks("dev")
        return self._in_known_folders(
            [each for each in self._differing() if known.isdisjoint((each.name, each.sha256))]
        )

    def rewritten(self) -> Selection:
        """Files that have other content, or lie in another folder. The champion may know some of their items."""
        if not self._champion or self._are_keyed:
            return _NONE
        known = self._marks("train") | self._marks("dev")
        return Selection([each for each in self._differing() if not known.isdisjoint((each.name, each.sha256))])

    def with_every_folder(self, selection: Selection) -> Selection:
        """For a dataset that numbers its classes by the folders that it is given."""
        present = {each.path.parent.name for each in selection.files}
        fillers = {each.path.parent.name: each for each in self._files if each.path.parent.name not in present}
        return replace(selection, files=[*selection.files, *fillers.values()])

    def example(self, selection: Selection) -> str:
        return (self._differing() if selection.positions is not None else selection.files)[-1].name

    def _differing(self) -> list[StoredFile]:
        known = {_identity(each) for split in ("train", "dev") for each in self._before.get(split, ())}
        return [each for each in self._files if _identity(each) not in known]

    def _in_known_folders(self, files: list[StoredFile]) -> Selection:
        folders = folders_of(each.path for each in self._before["train"])
        is_class = self._now.traits.is_labelled_by_folder
        return Selection([each for each in files if not is_class or each.path.parent.name in folders])

    def _marks(self, split: str) -> set[str]:
        files = self._before.get(split, ())
        return {each.name for each in files} | _hashes(files)


def _hashes(files: tuple[StoredFile, ...]) -> set[str]:
    return {each.sha256 for each in files}


def _identity(file: StoredFile) -> tuple[str, str]:
    """Its folder may be its label."""
    return file.path.parent.name, file.sha256
