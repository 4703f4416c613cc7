"""Arrays on disk give what Python's lists and sets give."""

from unittest.mock import patch

import numpy as np
from hypothesis import given, strategies as st

from shardfit.data.rows import disk_array
from shardfit.data.rows.disk_array import DiskArray, aggregate_by_hash, copy_numbers, is_among, selected
from shardfit.data.rows.values import rehashed

NUMBERS = st.lists(st.integers(0, 12), max_size=40)


def hashed(numbers):
    return DiskArray.holding(rehashed(np.array(numbers, np.uint64)))


@given(NUMBERS, NUMBERS, st.sampled_from([3, 7, 100]))
def test_set_operations_do_not_depend_on_the_window(numbers, others, window):
    with patch.object(disk_array, "WINDOW", window):
        places = DiskArray.holding(np.arange(len(numbers)))
        found = is_among(hashed(numbers), hashed(others))
        assert selected(places, found)[:].tolist() == [at for at, each in enumerate(numbers) if each in others]
        assert copy_numbers(hashed(numbers))[:].tolist() == [
            numbers[:at].count(each) for at, each in enumerate(numbers)
        ]
        assert aggregate_by_hash(hashed(numbers), places, "min")[:].tolist() == list(map(numbers.index, numbers))


@given(st.permutations(range(30)))
def test_rows_are_read_and_written_in_any_order(order):
    with patch.object(disk_array, "WINDOW", 8):
        array = DiskArray(30, np.int64, width=2)
    values = np.arange(60).reshape(30, 2)
    array[np.array(order)] = values
    assert (array[np.array(order)] == values).all() and (array[:][order] == values).all()
