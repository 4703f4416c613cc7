"""Texts and sentences mean the same in any script, Unicode form and kind of file."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from samples import chunk_hashes, from_text, predicted, prepared, settings_for, untrained
from seqeval.metrics.sequence_labeling import get_entities

from shardfit import InputError
from shardfit.learning.metrics.spans import find_spans, marks_spans, span_codes
from shardfit.serving.predictions import Request, write_predictions

SENTENCES = [[("Zoë", "NNP", "U-PER"), ("left", "VBD", "O")], [("to", "TO", "O"), ("Köln", "NNP", "U-LOC")]] * 3


def columns(line, before=""):
    return "".join(
        before + "".join(line.format(*token, n=n) + "\n" for n, token in enumerate(each, 1)) + "\n"
        for each in SENTENCES
    )


def tagger(folder, content, name="a.conll", *overrides):
    (folder / name).write_text(content)
    return prepared(settings_for(str(folder / name), None, type="tagging", dev_fraction=0), *overrides)


def test_scripts_with_no_spaces_are_split_into_characters_and_their_pairs(tmp_path):
    content = "text,label\n我要退款。iPhone15,a\nパスワード don't,b\n"
    features = from_text(tmp_path, content, type="text", text="text", dev_fraction=0).index().task.features
    assert set(features.vocabularies["words"]) == {*"我要退款。パスワード't", "iphone15", "don"}
    assert "<退><款>" in features.vocabularies["ngrams"]
    assert features.model_copy(update={"unicode_aware": False}).word.findall("我要退款。") == ["我要退款", "。"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.conll", unicodedata.normalize("NFD", columns("{0}\t{2}"))),
        ("b.tsv", columns("{n}\t{0}\t{2}")),
        ("b.tsv", columns("{n}\t{0}\t{2}", before="#\thttp://example.org\t[2009]\tx\n")),
        (
            "b.jsonl",
            '{"tokens": ["Zoë", "left"], "labels": ["U-PER", "O"]}\n{"tokens": "to Köln", "labels": "O U-LOC"}\n' * 3,
        ),
    ],
    ids=["separate accents", "numbered", "numbered with comments", "JSON Lines"],
)
def test_a_form_leaves_no_trace(tmp_path, name, content):
    clean, other = tagger(tmp_path, columns("{0}\t{2}")), tagger(tmp_path, content, name)
    assert (chunk_hashes(other), other.index().task) == (chunk_hashes(clean), clean.index().task)
    model = untrained(clean)
    assert predicted(model, tmp_path / name) == predicted(model, tmp_path / "a.conll")


def test_words_that_are_numbers_stay_words(tmp_path):
    assert set(tagger(tmp_path, "1 O\n2 B-x\n").index().task.features.vocabularies["words"]) == {"1", "2"}


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_tagger_reads_what_it_writes(tmp_path, name):
    model = untrained(tagger(tmp_path, columns("{0}\t{2}")))
    write_predictions(model, str(tmp_path / "a.conll"), str(tmp_path / name), Request(None, (), False))
    assert predicted(model, tmp_path / name) == predicted(model, tmp_path / "a.conll")
    assert list(model.tag_files(tmp_path / name)) == list(model.tag_files(tmp_path / "a.conll"))


@pytest.mark.parametrize("row", ['{"words": ["a"]}', '{"tokens": ["a", "b"], "labels": ["O"]}'])
def test_a_row_without_tokens_or_their_labels_is_refused(tmp_path, row):
    with pytest.raises(InputError, match=r"a\.jsonl, line 1 needs '(tokens|labels)'"):
        tagger(tmp_path, row, "a.jsonl")


def test_a_model_that_takes_pos_tags_word_and_pos(tmp_path):
    data = tagger(tmp_path, columns("{0}\t{1}\t{2}"), "a.conll", "model.encoder.pos_size=2")
    model = untrained(data)
    (tmp_path / "new.conll").write_text(columns("{0}\t{1}"))
    frame = pd.DataFrame([{"tokens": [t[0] for t in each], "pos": [t[1] for t in each]} for each in SENTENCES])
    assert predicted(model, tmp_path / "new.conll") == list(map(list, predicted(model, frame)))
    assert next(model.tag_files(tmp_path / "new.conll")).startswith("Zoë\tNNP\t")
    (tmp_path / "new.conll").write_text(columns("{0}\t{2}"))
    with pytest.raises(InputError, match="has no pos column"):
        predicted(model, tmp_path / "new.conll")


def test_bilou_spans_are_those_of_iobes():
    labels = np.random.default_rng(0).choice(["O", *(f"{a}-{b}" for a in "BILU" for b in "xy")], 300).tolist()
    expected = get_entities([label.replace("L-", "E-").replace("U-", "S-") for label in labels])
    found = find_spans(span_codes(labels), np.arange(300) == 0)
    assert sorted(span[:2] for span in found) == [span[1:] for span in expected]
    assert marks_spans(labels) and not marks_spans(["S", "L"])
