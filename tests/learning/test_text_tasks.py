import io
import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from corpus import as_columns, as_pairs, as_table, requests, text_job
from oracles import on
from safetensors.torch import load_file
from samples import log_entries, said
from seqeval.metrics import f1_score as span_f1

import shardfit
from shardfit.configs.loading import override_reading
from shardfit.configs.reading import ReadConfig

TEST = requests(40, seed=1)


def labels_in(text, column=-1):
    return [
        [line.split()[column] for line in block.splitlines() if line[0] != "#"] for block in text.strip().split("\n\n")
    ]


@pytest.fixture(scope="module")
def mixed(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return folder, train(text_job(folder, "intent", "entities", "relations"), "training.max_epochs=8")


def test_three_types_of_task_learn_in_one_model(mixed):
    test = {task: splits["test"] for task, splits in mixed[1].metrics.items()}
    assert min(test["intent"]["accuracy"], test["entities"]["span_f1"], test["relations"]["accuracy"]) > 0.9


def test_reported_span_f1_equals_seqeval_on_the_predictions(train, cli, tmp_path):
    result = train(text_job(tmp_path, "entities", count=100))
    status, output, _ = cli("predict", result.model, "test.conll")
    expected = span_f1(labels_in(as_columns(TEST)), labels_in(output))
    assert status == 0 and 0 < expected < 1
    assert result.metrics["entities"]["test"]["span_f1"] == pytest.approx(expected)
    assert (
        json.loads(cli("evaluate", result.model, "test.conll", "--json")[1])["metrics"]
        == result.metrics["entities"]["test"]
    )


def test_every_way_to_give_sentences_gets_the_same_tags(mixed, cli, tmp_path):
    folder, result = mixed
    (tmp_path / "plain.txt").write_text("\n".join(" ".join(each.words) for each in TEST))
    (tmp_path / "bare.conll").write_text(as_columns(TEST, lambda word, *_: word))
    (tmp_path / "blank.conll").write_text(as_columns(TEST, lambda word, *_: f"{word} _"))
    inputs = [folder / "test.conll", "plain.txt", "bare.conll", "blank.conll"]
    outputs = [cli("predict", result.model, each, "--task", "entities")[1] for each in inputs]
    tags = shardfit.load(result.model).predict(pd.DataFrame({"tokens": [each.words for each in TEST]}), "entities")
    assert [labels_in(each, 0) for each in outputs] == [[each.words for each in TEST]] * 4
    assert [labels_in(each) for each in outputs] == [list(map(list, tags.prediction))] * 4


def test_a_dual_task_follows_the_heads_it_is_given(mixed, cli, tmp_path):
    folder, result = mixed
    (tmp_path / "pairs.conll").write_text(as_pairs(TEST))
    assert cli("predict", result.model, folder / "test.conllu", "--task", "relations", "-o", "out.conllu")[0] == 0
    from_pairs = labels_in(cli("predict", result.model, "pairs.conll", "--task", "relations")[1], 3)
    assert labels_in(Path("out.conllu").read_text(), 7) == from_pairs
    frame = pd.DataFrame({"tokens": ["book seats to Oslo"] * 2, "heads": [[-1, 0, 3, 1], [3, -1, -1, -1]]})
    model = shardfit.load(result.model)
    assert list(model.predict(frame, "relations").prediction[0]) == ["root", "obj", "case", "nmod"]
    outputs = model.network.infer("relations", model.network.tasks["relations"].features.encode(as_table(frame)))
    assert not torch.allclose(outputs[:4], outputs[4:], atol=0.1)
    with pytest.raises(shardfit.InputError, match="position 1: heads must have"):
        model.predict(frame.assign(heads=[[-1, 0, 3, 1], [4, 0, 0, 0]]), "relations")


def test_plain_lines_are_labelled_as_the_same_texts_in_a_table(mixed, cli, tmp_path):
    texts = ["cancel seats, to Oslo", "", 'book "seats', "to; Oslo\tplease"]
    pd.DataFrame({"message": texts}).to_csv("new.csv", index=False)
    Path("new.txt").write_text("\r\n".join(texts), encoding="utf-8-sig")
    task = [mixed[1].model, "new.txt", "--task", "intent"]
    assert "read.format to lines" in cli("predict", *task)[2]
    Path("quoted.txt").write_text('book seats\ncancel, "please"!\n')
    assert "read.format to lines" in cli("predict", mixed[1].model, "quoted.txt", "--task", "intent")[2]
    status, output, _ = cli("predict", *task, "--read", "format=lines")
    assert (status, output) == cli("predict", mixed[1].model, "new.csv", "--task", "intent")[:2]
    assert pd.read_csv(io.StringIO(output)).message.fillna("").tolist() == texts
    assert "'message', 'intent' are needed" in cli("evaluate", *task, "--read", "format=lines")[2]
    assert "read.delimiter does nothing" in cli("predict", *task, "--read", "format=lines", "--read", "delimiter=;")[2]
    Path("new.txt").rename("texts.csv")
    assert "read.format" not in cli("predict", mixed[1].model, "texts.csv", "--task", "intent")[2]
    assert "Rename it" in cli("predict", mixed[1].model, "texts.csv", "--task", "intent", "--read", "format=lines")[2]


def test_plain_lines_do_not_inherit_how_the_training_table_was_laid_out():
    stored = ReadConfig(skip_lines=2, delimiter=";", dates="day_first")
    assert override_reading(stored, ["format=lines"]) == ReadConfig(format="lines", dates="day_first")
    assert override_reading(stored, ["format=lines", "skip_lines=1"]).skip_lines == 1
    with pytest.raises(shardfit.InputError, match=r"read\.columns does nothing for files of sentences"):
        override_reading(ReadConfig(), ["columns=a"], is_sentences=True)


def test_texts_that_are_empty_or_new_get_a_prediction(mixed, cli, tmp_path):
    pd.DataFrame({"id": [1, 2, 3, 4], "message": ["cancel seats to Oslo", "", "null", "ζζζ"]}).to_csv(
        "new.csv", index=False
    )
    rows = pd.read_csv(io.StringIO(cli("predict", mixed[1].model, "new.csv", "--task", "intent")[1]))
    assert rows.prediction[0] == "refund" and rows.filter(like="probability").sum(axis=1).round(6).tolist() == [1] * 4


def test_a_text_run_gives_one_hash_on_any_workers_and_after_a_break(train, cluster, tmp_path):
    def run(name, *overrides):
        job = text_job(tmp_path / name, "intent", "entities", "relations", count=60)
        return train(job, "parallel.shards_per_epoch=4", "training.max_epochs=2", *overrides)

    run("broken", "training.max_epochs=1")
    resumed = run("broken", on(cluster))
    assert "Resuming" in said(train)
    assert run("inline").weights_sha256 == run("workers", on(cluster)).weights_sha256 == resumed.weights_sha256


@pytest.mark.parametrize("sync", ["average", "allreduce"])
def test_shards_weigh_by_their_tokens(train, tmp_path, sync):
    """With one SGD step on each of two shards, of 2 and 200 tokens, the round equals one step on both together."""
    (tmp_path / "a.conll").write_text("a x\nb y\n\n" + "a y\nb x\nc x\n" * 66 + "c y\nb y\n")
    job = text_job(tmp_path, "entities", dropout=0)
    job["tasks"]["entities"] = {"type": "tagging", "train": str(tmp_path / "a.conll"), "dev_fraction": 0}
    apart, together = (
        load_file(
            train(job, "training.optimizer={name: sgd, lr: 0.5}", f"parallel={parallel}").model + "/weights.safetensors"
        )
        for parallel in ({"sync": sync}, {"replicas": 1})
    )
    torch.testing.assert_close(apart, together, rtol=0, atol=1e-6)


ENCODER_SETTINGS = [
    "rnn=gru",
    "layers=2",
    "hidden=[16, 8]",
    "highway=true",
    "character_size=5",
    "character_state=0",
    "pos_size=3",
    "entity_size=3",
    "position_size=3",
    "distance_size=3",
    "predicate_flag=true",
]


@pytest.mark.parametrize("setting", ENCODER_SETTINGS)
def test_an_encoder_setting_changes_the_network_and_all_of_it_is_trained(tmp_path, setting):
    (tmp_path / "pairs.conll").write_text(as_pairs(requests(30)))
    job = text_job(tmp_path, "entities", count=30)
    job["tasks"]["roles"] = {"type": "dual", "train": str(tmp_path / "pairs.conll")}
    plain, changed = (shardfit.TaskManager(job, each) for each in ([], [f"model.encoder.{setting}"]))
    network = changed._spec.new_network()
    sum(first_loss(network, changed._spec, task) for task in job["tasks"]).backward()
    assert changed.count_parameters() != plain.count_parameters()
    assert [name for name, parameter in network.named_parameters() if not parameter.grad.any()] == []


def test_a_text_task_reads_the_rnn_beside_token_tasks_or_when_asked(tmp_path):
    def reaches_rnn(job, *overrides):
        setup = shardfit.TaskManager(job, overrides)._spec
        network = setup.new_network().eval()
        first_loss(network, setup, "intent").backward()
        return any(each.grad is not None for name, each in network.named_parameters() if "encoder" in name)

    alone = text_job(tmp_path, "intent", count=30, encoder={})
    assert reaches_rnn(text_job(tmp_path, "intent", "entities", count=30))
    assert reaches_rnn(alone, "model.encoder.ngram_size=0") and not reaches_rnn(alone)


def test_a_model_that_takes_pos_tags_refuses_input_without_them(train, tmp_path):
    (tmp_path / "plain.txt").write_text("book seats\n")
    job = text_job(tmp_path, "entities", count=30)
    job["tasks"]["entities"] = {"type": "tagging", "target": "deprel", "train": str(tmp_path / "train.conllu")}
    model = shardfit.load(train(job, "model.encoder.pos_size=3").model)
    with pytest.raises(shardfit.InputError, match="has no pos column"):
        list(model.tag_files(tmp_path / "plain.txt"))


def test_word_vectors_stay_frozen_and_travel_with_the_model(train, tmp_path):
    path = tmp_path / "glove.txt"
    path.write_text("zurich 1 2\nunused 3 4\noslo 5 6\n. . . 7 8\n")
    job = text_job(tmp_path, "entities", count=30)
    result = train(job, f"model.encoder.vectors={path}", "model.encoder.vector_words=1")
    path.write_text("oslo 5 six\n")
    with pytest.raises(shardfit.InputError, match=r"glove\.txt, line 1 is not a word followed by 2 numbers"):
        train(job, f"model.encoder.vectors={path}")
    path.unlink()
    model = shardfit.load(result.model)
    table = model.network.shared.encoder.word_vectors
    assert dict(zip(table.keys, table.weight.tolist(), strict=True)) == {None: [0, 0], "oslo": [5, 6], "zurich": [1, 2]}
    examples = model.network.tasks["entities"].features.encode(
        as_table(pd.DataFrame({"tokens": ["Zurich x"], "heads": [[0, 0]]}))
    )
    assert table("entities", examples["tokens.vectors"]).tolist() == [[1, 2], [0, 0]]


def test_monitor_picks_the_epoch_by_the_named_metric(train, tmp_path):
    job = text_job(tmp_path, "intent", "entities", count=60)
    train(job, "training.monitor=entities.loss")
    (epoch,) = log_entries(job["store"], "epoch")
    assert epoch["score"] == -epoch["dev"]["entities"]["loss"]
    with pytest.raises(shardfit.InputError, match=r"no such metric.*entities\.span_f1"):
        train(job, "training.monitor=rmse")


def test_the_default_score_is_the_mean_by_weight(train, tmp_path):
    job = text_job(tmp_path, "intent", "entities", count=60)
    train(job, "tasks.intent.weight=3")
    (epoch,) = log_entries(job["store"], "epoch")
    assert epoch["score"] == pytest.approx(
        (3 * epoch["task_scores"]["intent"] + epoch["dev"]["entities"]["span_f1"]) / 4
    )


def first_loss(network, setup, task):
    chunk = setup.load_chunk(task, 0)
    return network.loss(task, network(task, chunk), chunk)
