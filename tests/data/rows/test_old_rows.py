"""What counts as a rewritten history."""

import numpy as np
import pandas as pd
import pytest
from row_nights import RowNights, customers

from shardfit.promotion.limits import REWRITTEN_SHARE
from shardfit.promotion.old_rows import trace_old_rows


@pytest.mark.parametrize("is_usual", [True, False])
def test_copies_rewrite_history_only_if_rows_did_not_repeat_before(tmp_path, is_usual):
    nights = RowNights(tmp_path)
    pool = customers(300)
    first = pool.sample(900, replace=True, random_state=0) if is_usual else pool
    nights.read(first)
    earlier = nights.rows
    changes = nights.read(pd.concat([first, pool.sample(200, replace=True, random_state=1)])).changes
    assert changes.repeated > 150
    assert (trace_old_rows(earlier, nights.rows).rewritten < REWRITTEN_SHARE) is is_usual


def with_twins(rows, seed):
    """Make one row in fifty equal to another, anywhere in the history."""
    random = np.random.default_rng(seed)
    places = np.arange(len(rows))
    places[::50] = random.integers(len(rows), size=len(places[::50]))
    return rows.iloc[places]


def history_after(folder, first, second):
    nights = RowNights(folder)
    nights.read(first)
    earlier = nights.rows
    nights.read(second)
    return trace_old_rows(earlier, nights.rows)


@pytest.mark.parametrize(("seed", "step"), [(0, 400), (1, 1000), (2, 1600)])
def test_rows_that_recur_do_not_make_a_sliding_window_look_rewritten(tmp_path, seed, step):
    rows = with_twins(customers(4000), seed)
    history = history_after(tmp_path, rows[:2000], rows[step : 2000 + step])
    is_aged = history.is_aged[:]
    assert history.rewritten < 0.01
    assert is_aged[:step].mean() > 0.95 and not is_aged[step:].any()


def test_rows_that_recur_do_not_hide_that_all_others_are_gone(tmp_path):
    rows = with_twins(customers(4000), 0)
    history = history_after(tmp_path, rows[:2000], rows[2000:])
    assert history.is_replaced and "Hardly any" in history.text


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_a_filter_is_not_taken_for_a_window(tmp_path, share):
    rows = customers(2000)
    kept = rows[np.random.default_rng(0).random(len(rows)) > share]
    assert history_after(tmp_path, rows, kept).rewritten == pytest.approx(share, rel=0.15)
