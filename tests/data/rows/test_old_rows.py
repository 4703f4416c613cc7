"""What counts as a rewritten history."""

import pandas as pd
import pytest
from row_nights import RowNights, customers

from shardfit.data.rows.old_rows import trace_old_rows
from shardfit.promotion.limits import REWRITTEN_SHARE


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
