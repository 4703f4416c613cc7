import pytest

from shardfit.flows.retraining.bad_files import mentions


@pytest.mark.parametrize("text", ["1.csv, line 3: no label.", "Repair 1.csv.", "Cannot read '/data/1.csv'"])
def test_an_error_blames_the_file_that_it_names(text):
    assert mentions(text, "1.csv")


@pytest.mark.parametrize("other", ["11.csv", "2024-1.csv", "1.csv.gz", "1.csv-old", "1xcsv"])
def test_an_error_spares_a_file_whose_name_is_part_of_another(other):
    assert not mentions(f"{other}, line 3: no label.", "1.csv")
