"""What the gate is told about earlier nights, and about the champion on the new rows."""

from types import SimpleNamespace as Stub

import pytest

from shardfit.flows.retraining.judgement import circumstances_of
from shardfit.kinds.protocol import Review
from shardfit.storage.registry.entries import Decision, Fingerprints, NewRows
from shardfit.storage.runs.row_changes import RowChanges

# Each version's settings, and its change in error on the old rows.
HISTORY = [("narrow", None), ("narrow", 0.01), ("wide", -0.6), ("wide", -0.02)]


def fingerprints(settings):
    return Fingerprints(data="tonight", settings=settings, gate="")


def new_rows(loss, error=0.0):
    return NewRows(rows=700, metrics={"loss": loss}, promised={"loss": 1.0}, errors={"loss": error})


def circumstances(settings, review, drifts=(), changes=None, lost_nights=0, lacks_files=False, **then):
    promotions = {}
    for earlier, (its_settings, change) in enumerate(HISTORY):
        promotions[earlier + 1] = Stub(
            fingerprints=fingerprints(its_settings),
            against=earlier or None,
            waived=None,
            losses={},
            champion_on_new_rows={"main": new_rows(2.0 if earlier + 1 in drifts else 1.0)},
            on_old_rows={"main": Stub(change=change)} if earlier else {},
        )
    lost = [
        Decision.model_construct(fingerprints=Fingerprints(data=str(night), settings=settings, gate=""), **then)
        for night in range(lost_nights)
    ]
    registry = Stub(promotions=promotions, since_the_champion=lambda: lost, has_accepted=lambda _: False)
    rows = {"main": Stub(index=lambda: Stub(changes=changes))}
    night = Stub(champion=Stub(version=Stub(number=len(HISTORY))), kind=Stub(baseline=""), rows=rows)
    return circumstances_of(night, review, {}, registry, fingerprints(settings), lacks_files=lacks_files)


def test_a_gain_by_other_settings_is_no_luck():
    assert circumstances("wide", Review()).earlier_changes == {"main": [0.01, -0.02]}


def test_a_loss_by_drift_is_no_luck():
    assert circumstances("wide", Review(), drifts=[4]).earlier_changes == {"main": [0.01]}


def test_luck_excuses_nothing_on_a_night_with_new_settings():
    assert circumstances("wider", Review()).earlier_changes == {"main": []}


@pytest.mark.parametrize(
    ("loss", "error", "usual"), [(1.05, 0.0, ["main"]), (1.1, 0.04, []), (1.1, 0.12, ["main"]), (1.3, 0.12, [])]
)
def test_new_rows_are_usual_if_the_loss_rises_little_or_within_its_error(loss, error, usual):
    assert circumstances("wide", Review(on_new_rows={"main": new_rows(loss, error)})).has_usual_new_rows == usual


@pytest.mark.parametrize(("new", "lacks_files", "usual"), [(500, True, ["main"]), (1000, True, []), (500, False, [])])
def test_usual_rows_are_not_blamed_while_a_window_lacks_a_file(new, lacks_files, usual):
    changes = RowChanges(unchanged=2000, new=new, changed=0, repeated=0, vanished=1000, columns={})
    review = Review(on_new_rows={"main": new_rows(1.0)})
    found = circumstances("wide", review, changes=changes, lost_nights=3, lacks_files=lacks_files)
    assert found.has_usual_new_rows == usual


@pytest.mark.parametrize(("left_out", "usual"), [(("bad.csv",), ["main"]), ((), [])])
def test_nights_that_were_short_of_rows_do_not_count_against_later_files(left_out, usual):
    fewer = {"main": RowChanges(unchanged=2000, new=500, changed=0, repeated=0, vanished=1000, columns={})}
    review = Review(on_new_rows={"main": new_rows(1.0)})
    found = circumstances("wide", review, lost_nights=3, left_out=left_out, row_changes=fewer)
    assert found.has_usual_new_rows == usual
