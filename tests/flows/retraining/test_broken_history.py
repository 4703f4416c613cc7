"""What the gate makes of damaged and harmless exports, and the ways out of a stop."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import Project, log_entries, said, shapes, write

import shardfit
from shardfit import InputError
from shardfit.flows.retraining import night
from shardfit.kinds.run_spec import RunSpec
from shardfit.promotion.gate import Ruling

SETTINGS = ["tasks.main.type=regression", "tasks.main.target=price", "training.max_epochs=6"]


def flats(seed, count=500):
    random = np.random.default_rng(seed)
    area = random.lognormal(4.5, 0.4, count).round(1)
    grade = random.integers(1, 6, count)
    price = (area * (2 + grade) * random.lognormal(0, 0.15, count)).round()
    return pd.DataFrame({"area": area, "grade": grade, "age": random.uniform(0, 99, count).round(2), "price": price})


def capped(rows):
    return rows.assign(price=rows.price.clip(upper=500))


def shuffled(rows):
    return rows.assign(price=np.random.default_rng(0).permutation(rows.price))


class Agency(Project):
    def retrain(self, *overrides, **waivers):
        return super().retrain(*SETTINGS, *overrides, **waivers)

    def export(self, numbers, change=lambda rows: rows):
        for number in numbers:
            write(change(flats(number)), self.data / f"{number}.csv")

    def command(self, name):
        return [name, self.config, *(f"--set={each}" for each in SETTINGS)]

    def error(self):
        later = flats(99, 2000)
        return (shardfit.load(self.registry.find().folder.url).predict(later).prediction - later.price).abs().mean()


@pytest.fixture(scope="module")
def original(prefect_url, tmp_path_factory):
    agency = Agency(tmp_path_factory.mktemp("agency"))
    agency.export(range(4))
    assert agency.retrain().decision == "promoted"
    return agency


@pytest.fixture
def agency(original, tmp_path):
    """Its champion was trained on the files 0 to 3."""
    shutil.copytree(original.folder, tmp_path, dirs_exist_ok=True)
    return Agency(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (capped, "old rows have another 'price', which is now '500' in all of them"),
        (lambda rows: rows[rows.price < 550], "old rows are gone, though older ones are still there"),
    ],
)
def test_a_damaged_history_stops_the_night(agency, change, message):
    agency.export(range(5), change)
    with pytest.raises(InputError, match=f"(?s)version 1 stays.*{message}.*shardfit approve"):
        agency.retrain()
    assert agency.registry.open_trouble.outcome == "stopped"


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.sample(frac=1, random_state=0),
        lambda rows: rows.drop(rows.index[::50]),
        lambda rows: rows.assign(price=rows.price + 20 * (rows.index % 100 == 0)),
    ],
    ids=["another order", "erased rows", "corrected labels"],
)
def test_a_harmless_export_goes_through(agency, change):
    agency.export(range(5), change)
    assert agency.retrain().decision == "promoted"


def ruin_trainings(monkeypatch, seeds):
    """Turn the gradients of these seeds' trainings around. The set that is returned gets each such run."""
    updater = RunSpec.updater
    ruined = set()

    def ruining(spec, network, state, round_):
        if spec.config.seed in seeds:
            ruined.add(spec.blocks)
            for parameter in network.parameters():
                parameter.register_hook(lambda gradient: -gradient)
        return updater(spec, network, state, round_)

    monkeypatch.setattr(RunSpec, "updater", ruining)
    return ruined


def test_an_unlucky_training_is_replaced_by_one_with_another_seed(agency, monkeypatch):
    ruined = ruin_trainings(monkeypatch, {0})
    before = agency.error()
    agency.export([4, 5, 6])
    result = agency.retrain()
    assert len(ruined) == 1
    assert result.decision == "promoted"
    assert "It has the seed 1" in result.reason
    assert agency.error() < 1.03 * before
    assert agency.retrain().decision == "skipped"


def test_two_unlucky_trainings_are_not_blamed_on_usual_rows(agency, monkeypatch):
    ruined = ruin_trainings(monkeypatch, {0, 1})
    agency.export([4])
    result = agency.retrain()
    assert len(ruined) == 2
    assert result.decision == "rejected"
    assert "A model with another seed did not pass either" in result.reason


def drifted(rows):
    return rows.assign(price=rows.area * (8 - rows.grade / 2))


def test_drift_goes_through_a_sliding_window_once_the_next_rows_confirm_it(agency):
    decisions = []
    for number in (4, 5, 6):
        (agency.data / f"{number - 4}.csv").unlink()
        agency.export([number], drifted)
        decisions.append(agency.retrain().decision)
    assert decisions == ["held", "promoted", "promoted"]


def test_drift_is_confirmed_though_the_window_has_slid_past_all_old_rows(agency):
    decisions = []
    for gone, new in [((0, 1), (4, 5)), ((2, 3), (6, 7))]:
        for number in gone:
            (agency.data / f"{number}.csv").unlink()
        # These names say nothing of a window.
        for number in new:
            write(drifted(flats(number)), agency.data / f"{'3a' if number < 6 else '2a'}{number}.csv")
        result = agency.retrain()
        decisions.append(result.decision)
    assert decisions == ["held", "promoted"]
    assert result.row_changes["main"].unchanged == 0


def test_a_window_over_files_with_unpadded_numbers_rewrites_nothing(prefect_url, tmp_path):
    agency = Agency(tmp_path)
    agency.export([8, 9, 10])
    agency.retrain()
    (agency.data / "8.csv").unlink()
    agency.export([11], drifted)
    result = agency.retrain()
    assert result.decision == "held" and "gone" not in result.reason


def test_drift_goes_through_though_the_window_moved_on_while_no_night_ran(agency):
    for number in range(4):
        (agency.data / f"{number}.csv").unlink()
    agency.export([8, 9, 10], drifted)
    assert agency.retrain().decision == "held"
    (agency.data / "8.csv").unlink()
    agency.export([11], drifted)
    assert agency.retrain().decision == "promoted"


def test_a_stop_does_not_blame_every_file_of_a_window(agency, monkeypatch):
    for number in range(4):
        (agency.data / f"{number}.csv").unlink()
    agency.export([4, 5, 6, 7])
    monkeypatch.setattr(night, "decide", lambda *_: Ruling("stopped", "The challenger was unlucky."))
    with pytest.raises(InputError, match="unlucky"):
        agency.retrain()
    assert agency.registry.decisions[-1].blamed == {}


def test_sound_nights_go_on_without_the_bad_files_that_fill_a_window(agency):
    for number in (4, 5, 6):
        (agency.data / f"{number - 4}.csv").unlink()
        agency.export([number], lambda rows: rows.eval("price = price * 100"))
        with pytest.raises(InputError, match=rf"{number}\.csv: the target"):
            agency.retrain()
    (agency.data / "3.csv").unlink()
    agency.export([7])
    result = agency.retrain()
    assert result.row_changes["main"].new == 500
    assert re.search(r"Left out.*4\.csv.*5\.csv.*6\.csv", result.reason)


def test_drift_in_one_growing_file_is_confirmed_too(agency):
    decisions = []
    for number in (4, 5):
        drifted(flats(number)).to_csv(agency.data / "3.csv", mode="a", header=False, index=False)
        decisions.append(agency.retrain().decision)
    assert decisions == ["held", "promoted"]


def test_a_refuted_drift_stops_each_night_while_its_rows_are_in_the_one_file(agency):
    def append(rows):
        rows.to_csv(agency.data / "3.csv", mode="a", header=False, index=False)

    append(drifted(flats(4)))
    assert agency.retrain().decision == "held"
    # The second would confirm a drift.
    for rows in (flats(5), drifted(flats(6, 2000))):
        append(rows)
        with pytest.raises(InputError, match="looked like drift"):
            agency.retrain()


@pytest.mark.thorough
def test_a_drift_that_no_one_file_can_show_is_not_left_out_file_by_file(agency):
    decisions = []
    for number in range(4, 10):
        write(drifted(flats(number, 150)).assign(price=lambda rows: 1.3 * rows.price), agency.data / f"{number}.csv")
        with suppress(InputError):
            agency.retrain()
        decisions.append(agency.registry.nights[-1].outcome)
        if decisions[-1] == "promoted":
            break
    assert decisions[:2] == ["stopped", "held"]
    assert decisions[-1] == "promoted"


def misjoined(rows):
    return rows.assign(price=rows.price.mask(rows.index % 2 == 0, shuffled(rows).price))


def test_a_fault_that_lasts_is_judged_as_a_whole_and_not_file_by_file(agency):
    agency.export([4, 5, 6, 7], misjoined)
    with pytest.raises(InputError, match=r"4\.csv"):
        agency.retrain()
    # Alone, this one does too little harm to show.
    write(misjoined(flats(8, 200)), agency.data / "8.csv")
    with pytest.raises(InputError, match=r"(?s)version 1 stays.*8\.csv"):
        agency.retrain()
    agency.export([9])
    assert agency.retrain().row_changes["main"].new == 500


def with_districts(rows):
    return rows.assign(district=np.where(rows.age < 50, "north", "south"))


def test_a_model_that_would_refuse_the_words_that_callers_send_waits_for_approval(prefect_url, tmp_path):
    agency = Agency(tmp_path)
    agency.export(range(3), with_districts)
    agency.retrain()
    agency.export(range(4), lambda rows: rows.assign(district=np.where(rows.age < 50, 0.5, 7.25)))
    result = agency.retrain()
    assert (result.decision, result.version) == ("held", 1)
    assert "'district' held words, and now holds numbers" in result.reason


def counts_of(month):
    """A detector's hourly counts, which follow the hour alone."""
    hours = pd.date_range(f"2024-{month:02}-01", periods=28 * 24, freq="h")
    noise = np.random.default_rng(month).normal(0, 10, len(hours))
    return pd.DataFrame({"when": hours, "price": (100 + 50 * np.sin(hours.hour / 4) + noise).round()})


def test_a_fault_that_is_learnt_for_its_own_dates_alone_is_never_served(prefect_url, tmp_path):
    road = Agency(tmp_path)
    settings = ["training.max_epochs=12", "training.optimizer.lr=0.01", "model.hidden=[64,64]"]
    for month in range(1, 6):
        write(counts_of(month), road.data / f"{month}.csv")
    assert road.retrain(*settings).decision == "promoted"

    faulty = counts_of(6)
    write(faulty.assign(price=faulty.price.where(faulty.when.dt.hour < 18, faulty.price + 85)), road.data / "6.csv")
    held = road.retrain(*settings)
    assert (held.decision, held.version) == ("held", 1)
    assert "old rows with the new dates" in held.reason

    write(faulty, road.data / "6.csv")
    assert road.retrain(*settings).decision == "promoted"


def test_a_fault_that_looks_like_drift_is_never_served(agency):
    good = agency.error()
    agency.export([4], drifted)
    assert re.search(r"drift or a faulty export.*4\.csv", agency.retrain().reason)
    agency.export([5])
    with pytest.raises(InputError, match=r"(?s)looked like drift.*4\.csv") as stop:
        agency.retrain()
    assert "5.csv" not in str(stop.value)
    for number in (6, 7):
        agency.export([number])
        result = agency.retrain()
        assert result.decision == "promoted"
        assert "4.csv. Repair or remove" in result.reason
    assert agency.error() < 1.1 * good


def test_a_stopped_challenger_is_approved_without_training_and_a_repair_undoes_it(agency, cli):
    good = agency.error()
    agency.export(range(5), capped)
    assert cli(*agency.command("retrain"))[0] == 2
    runs = len(log_entries(agency.store, "start"))
    assert "Version 2 is the champion" in cli(*agency.command("approve"))[1]
    assert len(log_entries(agency.store, "start")) == runs
    assert agency.error() > 1.3 * good
    agency.export(range(5))
    assert "again as version 1 had them" in agency.retrain().reason
    assert agency.error() < 1.1 * good


def test_later_nights_go_on_without_a_bad_file_until_it_is_repaired(agency):
    agency.export([4], shuffled)
    for _ in range(2):
        with pytest.raises(InputError, match=r"(?s)version 1 stays.*4\.csv"):
            agency.retrain()
    for number in (5, 6):
        agency.export([number])
        result = agency.retrain()
        assert (result.decision, result.row_changes["main"].new) == ("promoted", 500)
        assert "4.csv. Repair or remove" in result.reason
    assert "4.csv. Repair or remove" in agency.retrain().reason
    agency.export([4])
    assert "earlier night" not in agency.retrain().reason


def test_a_night_says_that_it_took_a_harmless_file_back(agency, monkeypatch):
    agency.export([4])
    with monkeypatch.context() as patch:
        patch.setattr(night, "decide", lambda *_: Ruling("stopped", "The challenger was unlucky."))
        with pytest.raises(InputError, match="unlucky"):
            agency.retrain()
    agency.export([5, 6])
    assert re.search(r"Taken back, after stopping an earlier night: \S*4\.csv", agency.retrain().reason)


@pytest.mark.thorough
def test_a_bad_file_does_not_keep_out_a_sound_one_that_was_blamed_later(agency, monkeypatch):
    agency.export([4], lambda rows: rows.drop(columns="price"))
    with pytest.raises(InputError, match=r"4\.csv"):
        agency.retrain()
    agency.export([5])
    with monkeypatch.context() as patch:
        patch.setattr(night, "decide", lambda *_: Ruling("stopped", "The challenger was unlucky."))
        with pytest.raises(InputError, match=r"(?s)unlucky.*5\.csv"):
            agency.retrain()
    for number in (6, 7):
        agency.export([number])
        assert agency.retrain("retrain.margin=-1").decision == "promoted"
    assert [Path(name).name for name in agency.registry.decisions[-1].left_out] == ["4.csv"]


def test_a_few_random_labels_stay_out_though_a_model_would_shrug_them_off(agency):
    write(shuffled(flats(4, 300)), agency.data / "4.csv")
    with pytest.raises(InputError, match="no longer follow"):
        agency.retrain()
    write(flats(5, 8000), agency.data / "5.csv")
    result = agency.retrain()
    assert (result.decision, result.row_changes["main"].new) == ("promoted", 8000)


def test_a_bad_file_stays_suspect_when_all_old_files_are_replaced(agency, monkeypatch):
    agency.export([4], shuffled)
    with pytest.raises(InputError, match=r"4\.csv"):
        agency.retrain()
    for number in range(4):
        (agency.data / f"{number}.csv").unlink()
    write(flats(5, 2000), agency.data / "0-again.csv")
    monkeypatch.setattr(
        night, "decide", lambda _, tonight, __: Ruling("rejected" if tonight.is_suspect else "promoted", "")
    )
    assert agency.retrain().decision == "rejected"


def test_a_repair_is_judged_by_the_last_version_that_had_no_faulty_row(agency):
    write(capped(flats(4, 60)), agency.data / "4.csv")
    agency.retrain(accept_data=True)
    for number in (5, 6):
        write(flats(number, 2000).eval("price = price / 2"), agency.data / f"{number}.csv")
    assert agency.retrain(accept_data=True).version == 3
    for number, count in [(4, 60), (5, 2000), (6, 2000)]:
        write(flats(number, count), agency.data / f"{number}.csv")
    assert "again as version 1 had them" in agency.retrain().reason


def test_approving_one_file_does_not_let_another_in(agency, cli):
    agency.export([4], shuffled)
    assert cli(*agency.command("retrain"))[0] == 2
    agency.export([5], lambda rows: rows.eval("area = area * 3").eval("price = price * 3"))
    assert cli(*agency.command("retrain"))[0] == 2
    cli(*agency.command("approve"))
    decision = agency.registry.decisions[-1]
    assert [Path(name).name for name in decision.left_out] == ["4.csv"]
    assert decision.row_changes["main"].new == 500


def test_an_acceptance_is_for_those_rows_and_not_for_the_name_of_their_file(agency):
    agency.export([4], lambda rows: rows.eval("price = price * 100"))
    assert agency.retrain("retrain.margin=1e9", accept_data=True).decision == "rejected"
    write(flats(5).eval("price = price * 100"), agency.data / "4.csv")
    with pytest.raises(InputError, match=r"4\.csv: the target 'price'"):
        agency.retrain()


def test_an_unchanged_dev_file_does_not_make_replaced_rows_aged(prefect_url, tmp_path):
    project = Project(tmp_path, has_dev=True)
    project.add_rows(1500)
    project.retrain()
    write(
        shapes(1500, seed=5).drop(columns="price").eval("width = 0.0005 - width").eval("mass = mass + 0.0005"),
        project.data / "0.csv",
    )
    with pytest.raises(InputError, match="None of the old rows is left"):
        project.retrain()


def test_a_stale_export_is_no_repair(agency):
    agency.export(range(4, 10))
    result = agency.retrain("training.optimizer.lr=0.002")
    assert result.version == 2, result.reason
    for number in range(4, 10):
        (agency.data / f"{number}.csv").unlink()
    with pytest.raises(InputError, match=r"(?s)version 2 stays.*most rows are gone"):
        agency.retrain()


def test_an_unreadable_file_is_left_out_too(agency):
    agency.export([4], lambda rows: rows.drop(columns="price"))
    with pytest.raises(InputError, match=r"4\.csv"):
        agency.retrain()
    agency.export([5])
    assert agency.retrain().decision == "promoted"


def test_with_manual_approval_a_challenger_waits(agency, cli):
    agency.export([4])
    result = agency.retrain("retrain.approval=manual")
    assert (result.decision, result.version) == ("held", 1)
    assert "waits for `shardfit approve`" in agency.retrain("retrain.approval=manual").reason
    assert cli(*agency.command("approve"))[0] == 0
    assert agency.registry.find().version.result.weights_sha256 == result.challenger.weights_sha256
    assert cli(*agency.command("approve"))[0] == 2


def test_approving_a_night_that_the_checks_stopped_trains_it(agency, cli):
    agency.export(range(5), lambda rows: rows.eval("price = price * 100"))
    assert cli(*agency.command("retrain"))[0] == 2
    assert "Promoted: version 2" in cli(*agency.command("approve"))[1]


def test_only_a_new_column_that_the_challenger_leans_on_waits(agency):
    agency.export(range(5), lambda rows: rows.assign(floor=rows.index % 7))
    assert agency.retrain().decision == "promoted"
    agency.export(range(5), lambda rows: rows.assign(floor=rows.index % 7, tax=rows.price / 5))
    result = agency.retrain()
    assert result.decision == "held" and "leans on the new column 'tax'" in result.reason


def test_a_column_that_only_the_new_files_have_waits_for_the_others(agency):
    def with_leak(rows):
        return rows.assign(tax=rows.price / 10)

    agency.export([4], with_leak)
    result = agency.retrain()
    changes = result.row_changes["main"]
    assert (result.decision, changes.unchanged, changes.new) == ("promoted", 2000, 500)
    assert "'tax' is ignored until every training file has it" in result.reason
    assert agency.error() < 100
    agency.export(range(6), with_leak)
    assert "leans on the new column 'tax'" in agency.retrain().reason


def test_a_removed_column_is_hidden_from_both_models(agency):
    agency.export(range(5), lambda rows: rows.drop(columns="age"))
    assert agency.retrain().decision == "promoted"
    assert "the column 'age' is gone" in said(agency)


def test_a_shift_that_does_no_harm_gets_a_note(agency):
    agency.export([4], lambda rows: rows.eval("age = age / 3"))
    assert agency.retrain().decision == "promoted"
    assert "'age' has changed its scale" in said(agency)


def test_half_a_label_is_no_class(prefect_url, tmp_path):
    project = Project(tmp_path)
    rows = flats(0).assign(label=lambda f: np.where(f.price > 450, "high", "low")).drop(columns="price")
    (project.data / "0.csv").write_text(rows.to_csv(index=False) + "80,3,10,hi")
    with pytest.raises(InputError, match="stops at the label 'hi', which looks like the start of 'high'"):
        project.retrain()
