"""What the gate is told about earlier nights, and about the champion on the new rows."""

from types import SimpleNamespace as Stub

import pytest

from shardfit.flows.retraining.judgement import circumstances_of
from shardfit.kinds.protocol import Review
from shardfit.storage.registry.entries import Fingerprints, NewRows

# Each version's settings, and its change in error on the old rows.
HISTORY = [("narrow", None), ("narrow", 0.01), ("wide", -0.6), ("wide", -0.02)]


def fingerprints(settings):
    return Fingerprints(data="tonight", settings=settings, gate="")


def circumstances(settings, review):
    promotions = {}
    for earlier, (its_settings, change) in enumerate(HISTORY):
        promotions[earlier + 1] = Stub(
            fingerprints=fingerprints(its_settings),
            against=earlier or None,
            waived=None,
            losses={},
            on_old_rows={"main": Stub(change=change)} if earlier else {},
        )
    registry = Stub(promotions=promotions, since_the_champion=list, has_accepted=lambda _: False)
    rows = {"main": Stub(index=lambda: Stub(changes=None))}
    night = Stub(champion=Stub(version=Stub(number=len(HISTORY))), kind=Stub(baseline=""), rows=rows)
    return circumstances_of(night, review, {}, registry, fingerprints(settings))


def test_a_gain_by_other_settings_is_no_luck():
    assert circumstances("wide", Review()).earlier_changes == {"main": [0.01, -0.02]}


def test_luck_excuses_nothing_on_a_night_with_new_settings():
    assert circumstances("wider", Review()).earlier_changes == {"main": []}


@pytest.mark.parametrize(
    ("loss", "error", "usual"), [(1.05, 0.0, ["main"]), (1.1, 0.05, []), (1.1, 0.12, ["main"]), (1.3, 0.12, [])]
)
def test_new_rows_are_usual_if_the_loss_rises_little_or_within_its_error(loss, error, usual):
    found = NewRows(rows=700, metrics={"loss": loss}, promised={"loss": 1.0}, errors={"loss": error})
    assert circumstances("wide", Review(on_new_rows={"main": found})).has_usual_new_rows == usual
