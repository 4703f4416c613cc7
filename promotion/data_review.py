"""The data checks of a retrain, over each changed file, over its new rows, and over the data as a whole."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from shardfit.core.errors import listed
from shardfit.learning.profiles.profiles import TARGET
from shardfit.promotion.column_changes import Column, Fault
from shardfit.promotion.data_checks import DataChecks
from shardfit.promotion.label_checks import LabelChecks, column_skill

# It goes before the name of a column that the champion does not take.
FURTHER = " further "

_MOST_SHOWN = 6
_COMMON_LABEL = 0.05


@dataclass
class DataReview:
    """Give it samples of converted rows whose numbers are named. `unlearnt` columns were constant in training."""

    data: DataChecks
    labels: LabelChecks | None
    unlearnt: Collection[str]
    _found: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    _misjoined: list[tuple[str, Fault]] = field(default_factory=list)
    _spares_the_target: bool = False

    def check_old_rows(self, place: str, rows: pa.Table, rewritten: Collection[str]) -> None:
        """First of all, and only if most rows are old. `rewritten` are the inputs that have changed in them."""
        if self.labels:
            misjoined = list(self.labels.misjoined(rows, self.data.columns(rows, rewritten)))
            self._misjoined = [(place, fault) for fault in misjoined]
            # A challenger learns nothing from labels that are noise throughout, so the gate rejects it.
            self._spares_the_target = bool(misjoined) or (abs(self.labels.score(rows).evidence) < 3 and not rewritten)

    def check(self, place: str, rows: pa.Table, *, spared: Collection[str] = ()) -> bool:
        """Whether the rows are sound. The `spared` columns may well be unlike the champion's in them."""
        self.note(place, faults := self._faults(rows, (), spared))
        return not faults

    def check_whole(self, place: str, rows: pa.Table, rewritten: Collection[str]) -> None:
        """Last, since it adds only what no file has shown."""
        self.note(place, [fault for fault in self._faults(rows, rewritten, ()) if fault.column not in self._found])
        for where, fault in self._misjoined if not self._found else ():
            self.note(where, [fault])
        if (target := self.data.columns(rows).get(TARGET)) and TARGET not in self._found:
            self.note(place, _vanished_labels(target))

    def note(self, place: str, faults: Iterable[Fault]) -> None:
        for fault in faults:
            places = self._found.setdefault(fault.column, (fault.text, []))[1]
            places += [] if place in places else [place]

    def sentences(self) -> list[str]:
        """One for each column, with the first place that showed it."""
        found = [
            f"{places[0]}{f' and {len(places) - 1:,} more' * (len(places) > 1)}: {text}"
            for text, places in self._found.values()
        ]
        rest = len(found) - _MOST_SHOWN
        return found[:_MOST_SHOWN] + [f"{rest:,} more columns are left out here."] * (rest > 0)

    def _faults(self, rows: pa.Table, rewritten: Collection[str], spared: Collection[str]) -> list[Fault]:
        columns = self.data.columns(rows, rewritten)
        # A broken column also breaks the champion's predictions, which would then blame the target.
        found = list(self.data.faults({name: each for name, each in columns.items() if name not in spared}))
        if self.labels and not found and not self._found:
            found = list(self.labels.faults(rows, {name: each for name, each in columns.items() if name not in spared}))
            found = found or ([] if self._spares_the_target else list(self.labels.unrelated(rows, columns)))
        return [*self._leaks(rows, rewritten), *found]

    def _leaks(self, rows: pa.Table, rewritten: Collection[str]) -> Iterator[Fault]:
        """A column is a leak if it says far more about the target than any that the champion had."""
        changed = {*self.unlearnt, *rewritten} - {TARGET}
        suspects = {name: rows[name] for name in rows.column_names if name in changed} | _further_columns(rows)
        limit = self.data.limits.max_column_skill
        for name, values in suspects.items():
            if name not in self.data.limits.unchecked and (skill := column_skill(values, rows[TARGET])) > limit:
                others = (each for each in rows.column_names if each not in changed and not each.startswith(" "))
                best = max((column_skill(rows[each], rows[TARGET]) for each in others), default=0.0)
                best = max(best, self.labels.promised.correlation**2 if self.labels and name in rewritten else 0.0)
                if 1 - skill < (1 - best) / 2:
                    yield Fault(
                        name,
                        f"the {'column' if name in changed else 'new column'} {name!r} all but gives away the target: "
                        f"alone it has a skill of {skill:.2f}, and the best column so far had {best:.2f}. If it is "
                        "filled in only once the target is known, list it under the task's ignore.",
                    )


def _further_columns(rows: pa.Table) -> dict[str, pa.ChunkedArray]:
    return {name.removeprefix(FURTHER): rows[name] for name in rows.column_names if name.startswith(FURTHER)}


def _vanished_labels(target: Column) -> Iterator[Fault]:
    shares, listed_share = target.before.shares, sum(target.now.shares.values())
    least = max(_COMMON_LABEL, 20 / len(target.values))
    gone = [label for label, share in shares.items() if share > least and label not in target.now.shares]
    if gone and listed_share > 1 - _COMMON_LABEL:
        yield target.fault(
            f"was {listed(gone, 3)} in {sum(map(shares.__getitem__, gone)):.0%} of the rows, and is in none"
        )
