import numpy as np
import pyarrow as pa
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from shardfit.data.rows.keyed_rows import RowBlocks
from shardfit.data.rows.packed_numbers import packed, unpacked
from shardfit.learning.inputs.number_matrix import as_column, number_matrix
from shardfit.storage.fs.store import Store

DECIMALS = st.decimals(-1000, 1000, places=2).map(float) | st.sampled_from([-0.0, np.nan])


@given(
    st.sampled_from([DECIMALS, DECIMALS | st.floats()]).flatmap(
        lambda values: arrays(np.float64, array_shapes(min_dims=2, max_dims=2, max_side=40), elements=values)
    )
)
def test_numbers_come_back_bit_for_bit(matrix):
    found = number_matrix(unpacked(packed(pa.table(as_column(matrix)))))
    np.testing.assert_array_equal(found, matrix)
    assert (np.signbit(found) == np.signbit(matrix))[~np.isnan(matrix)].all()


def test_a_number_of_four_digits_takes_under_three_bytes(tmp_path):
    matrix = np.random.default_rng(0).uniform(0, 100, (5000, 4)).round(2)
    block = RowBlocks(Store(str(tmp_path))).write("rows", packed(pa.table(as_column(matrix))))
    assert (tmp_path / block.name).stat().st_size < 3 * matrix.size
