import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings, strategies as st
from samples import REAL_DATA, needs_real_data

from shardfit import InputError
from shardfit.configs.task import TaskConfig
from shardfit.data.datasets.task_files import open_files
from shardfit.storage.fs.sources import find_sources


def opened(path, labelled=True, **task):
    config = TaskConfig(**{"type": "tagging", "train": str(path)} | task)
    return open_files(find_sources(config.train, "train"), config, labelled=labelled)[0]


def read(folder, content, name="a.conll", **task):
    (folder / name).write_bytes(content.encode())
    file = opened(folder / name, **task)
    assert "tokens" in file.columns()
    return [row for rows in file.blocks() for row in rows.table.to_pylist()]


def written(folder, content, name="a.conll", **task):
    """The file with each token's label set to the token in capitals."""
    (folder / name).write_text(content)
    file = opened(folder / name, labelled=False, **task)
    return "".join(
        file.written_with(lambda rows: [list(map(str.upper, each)) for each in rows.table["tokens"].to_pylist()])
    )


def conllu(*lines):
    return "".join(line if line.startswith(("#", "\n")) else "\t".join(line.split()) + "\n" for line in lines)


CONLLU = conllu(
    "# sent_id = 1\n",
    "1 go go VERB _ _ 0 root _ _",
    "2-3 dela _ _ _ _ _ _ _ _",
    "2 de de ADP _ _ 3 case _ _",
    "3 la la DET _ _ 1 obl _ _",
    "3.1 ghost _ _ _ _ _ _ 1:dep _",
    "\n",
    "1 # # SYM _ _ 0 root _ _",
)


def test_dialects_of_columns(tmp_path):
    content = "\ufeff-DOCSTART- O\r\n\r\n#nlp  B-topic\r\nrocks\tO\r\n \t\r\n\r\nNew York\tB-city\r\nNA O"
    rows = read(tmp_path, content)
    assert [(row["tokens"], row["labels"]) for row in rows] == [
        (["#nlp", "rocks"], ["B-topic", "O"]),
        (["New York", "NA"], ["B-city", "O"]),
    ]


def test_conllu_comments_ranges_and_empty_nodes(tmp_path):
    first, second = read(tmp_path, CONLLU, "a.conllu", type="dual", target="deprel")
    assert (first["tokens"], first["labels"], first["heads"]) == (
        ["go", "de", "la"],
        ["root", "case", "obl"],
        [-1, 2, 0],
    )
    assert (second["tokens"], second["pos"]) == (["#"], ["SYM"])


def test_a_label_is_never_also_an_input(tmp_path):
    assert read(tmp_path, CONLLU, "a.conllu", target="upos")[0]["pos"] == ["", "", ""]
    (row,) = read(tmp_path, "Oslo NNP LOC x\n", target=3)
    assert (row["pos"], row["entities"], row["labels"]) == (["NNP"], [""], ["LOC"])


def test_each_pair_of_label_and_head_is_an_example(tmp_path):
    rows = read(tmp_path, "she PRP O A0 1 O 2\nran VBD O O 1 O 2\nhome NN LOC A1 1 O -1\n", type="dual")
    assert [(row["labels"], row["heads"]) for row in rows] == [(["A0", "O", "A1"], [1, 1, 1]), (["O"] * 3, [2, 2, -1])]
    assert (rows[0]["pos"], rows[1]["entities"]) == (["PRP", "VBD", "NN"], ["O", "O", "LOC"])


@pytest.mark.parametrize(
    ("name", "content", "task", "message"),
    [
        ("a.conll", "a O\nb NN O\n", {}, "a.conll, line 2 has 3 fields, but the lines before it have 2"),
        ("a.conll", "a O\n\nb NN O\n", {}, "line 3 has 3 fields"),
        ("a.conll", "a\nb\n", {}, "line 1 has 1 column, so it has no label in column 2"),
        ("a.conll", "a O\n", {"target": 4}, "no label in column 4"),
        ("a.conll", "a O\n", {"target": "upos"}, "target is 'upos'"),
        ("a.conll", "\n\n", {}, "has no sentences"),
        ("a.conll", CONLLU.partition("\n")[2], {}, "read.format to conllu"),
        ("a.conll", "a O\n", {"type": "dual"}, "pairs of label and head"),
        ("a.conll", "a N O x 1\nb N O x 2\n", {"type": "dual"}, "line 2: the head '2' is no token .* Use 0 to 1"),
        (
            "a.conllu",
            CONLLU.replace("\t3\tcase", "\t9\tcase"),
            {"type": "dual", "target": "deprel"},
            "line 4: the head '9'",
        ),
        ("a.conllu", CONLLU.replace("\n\n", "\n"), {"target": "upos"}, "line 7 has the id '1' where 4 is due"),
        ("a.conllu", CONLLU.replace("\tADP\t_", "\tADP"), {"target": "upos"}, "line 4 has 9 fields"),
        ("a.conllu", CONLLU.replace("ADP", "_"), {"target": "upos"}, "line 4 has no upos"),
        ("a.conllu", CONLLU, {"target": "ner"}, "must be one of 'upos'"),
    ],
)
def test_bad_files_are_named_with_their_line(tmp_path, name, content, task, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, name, **task)


@pytest.mark.parametrize(
    ("name", "content", "task", "expected"),
    [
        ("a.conll", "a\nb\n\nc", {}, "a\tA\nb\tB\n\nc\tC\n\n"),
        ("a.conll", "-DOCSTART- O\n\na _\nb _\n\n", {}, "-DOCSTART- O\n\na A\nb B\n\n"),
        ("a.conll", "a\tNN\tO\n\n", {}, "a\tNN\tO\tA\n\n"),
        ("a.conll", "a NN O -1\n\n", {"type": "dual"}, "a NN O A -1\n\n"),
        ("a.conll", "a NN O _ 0 _ -1\n\n", {"type": "dual"}, "a NN O A 0 A -1\n\n"),
        ("a.txt", "a b\n\nc d e\n", {}, "a\tA\nb\tB\n\nc\tC\nd\tD\ne\tE\n\n"),
        ("a.txt", "a b\nc d\n", {"target": "upos"}, "a\tA\nb\tB\n\nc\tC\nd\tD\n\n"),
        ("a.txt", "a _\nb _\n\n", {}, "a A\nb B\n\n"),
    ],
)
def test_labels_are_written_back(tmp_path, name, content, task, expected):
    assert written(tmp_path, content, name, **task) == expected


def test_conllu_is_written_back_with_all_else_as_it_was(tmp_path):
    expected = CONLLU.replace("VERB", "GO").replace("ADP", "DE").replace("DET", "LA").replace("SYM", "#") + "\n"
    assert written(tmp_path, CONLLU.replace("VERB", "_"), "a.conllu", target="upos") == expected


@needs_real_data
@pytest.mark.parametrize(
    ("name", "sentences", "tokens"),
    [
        ("ud_english_atis/en_atis-ud-train.conllu", 4_274, 48_655),
        ("ud_english_atis/en_atis-ud-dev.conllu", 572, 6_644),
        ("ud_english_atis/en_atis-ud-test.conllu", 586, 6_580),
        ("wnut17/wnut17train.conll", 3_394, 62_730),
        ("wnut17/emerging.dev.conll", 1_009, 15_733),
        ("wnut17/emerging.test.annotated", 1_287, 23_394),
    ],
)
def test_published_counts(name, sentences, tokens):
    file = opened(REAL_DATA / name, target="upos" if name.endswith("conllu") else None)
    lengths = [len(each) for rows in file.blocks() for each in rows.table["tokens"].to_pylist()]
    assert (len(lengths), sum(lengths)) == (sentences, tokens)


ORIGINALS = [
    ("a.conll", "Anna\tB-PER\nsings\tO\n\nin\tO\nBonn\tB-LOC\n", {}),
    ("a.conll", "-DOCSTART- -X- O\n\nAnna NNP B-PER\nsings VBZ O\n", {}),
    ("a.conll", "go\troot\t-1\nhome\tobl\t0\n\nnow\troot\t-1\n", {"type": "dual"}),
    ("a.conllu", CONLLU, {"target": "upos"}),
    ("a.conllu", CONLLU, {"type": "dual", "target": "deprel"}),
]
insertions = st.text('\t\n\r #_-.019²a\xa0\x00"', max_size=3) | st.just("9" * 5000)
edits = st.lists(st.tuples(st.integers(0, 300), st.integers(0, 4), insertions), min_size=1, max_size=3)


@settings(max_examples=400)
@given(st.sampled_from(ORIGINALS), edits)
@example(ORIGINALS[4], [(CONLLU.index("3\tcase"), 0, "9" * 5000)])
def test_a_mutated_file_parses_or_is_refused_with_a_line(original, edits):
    name, content, task = original
    for place, cut, inserted in edits:
        at = place % (len(content) + 1)
        content = content[:at] + inserted + content[at + cut :]
    with tempfile.TemporaryDirectory() as folder:
        try:
            sentences = read(Path(folder), content, name, **task)
        except InputError as error:
            refusal, sentences = str(error), None
    if sentences is None and "has no sentences" in refusal:
        assert all(line.startswith("-DOCSTART-") for line in map(str.strip, content.splitlines()) if line)
    elif sentences is None:
        assert 1 <= int(re.search(r"line (\d+)", refusal)[1]) <= len(re.split("\r\n|\r|\n", content))
    for sentence in sentences or ():
        assert len(sentence["tokens"]) == len(sentence["labels"]) > 0
        assert all(word in content for word in sentence["tokens"] + sentence["labels"])
        assert all(-1 <= head < len(sentence["tokens"]) for head in sentence.get("heads", ()))
