import json
import shutil
import sys
from itertools import chain

import pandas as pd
import pytest
import torch
from corpus import as_frame, as_table, requests, text_job
from safetensors.torch import load_file, save_file
from samples import log_entries

import shardfit

TEST = requests(40, seed=1)


def pretrained_job(folder, pretrained, *tasks, **encoder):
    return text_job(folder, *tasks, encoder={"pretrained": str(pretrained), "lr_scale": 0.3, **encoder})


def test_it_learns_and_the_saved_model_needs_nothing_else(train, encoder, tmp_path):
    copy = shutil.copytree(encoder, tmp_path / "bert")
    result = train(pretrained_job(tmp_path, copy, "intent", "entities", freeze="none"), "training.max_epochs=6")
    shutil.rmtree(copy)
    model = shardfit.load(result.model)
    assert result.metrics["entities"]["test"]["span_f1"] > 0.9
    assert model.evaluate(as_frame(TEST), "intent") == pytest.approx(result.metrics["intent"]["test"])
    long = [*chain(*(each.words for each in TEST)), "\u200b", "unheard"]
    (tags,) = model.predict(pd.DataFrame({"tokens": [long]}), "entities").prediction
    truth = [token[2] for each in TEST for token in each.tokens]
    assert len(tags) == len(long) and sum(map(str.__eq__, tags, truth)) > 0.8 * len(truth)


def test_a_frozen_encoder_gives_each_token_its_first_pieces_state(train, encoder, tmp_path):
    import transformers

    network = shardfit.load(train(pretrained_job(tmp_path, encoder, "entities", freeze="all")).model).network
    frame = pd.DataFrame({"tokens": ["book flights to Oslo", "seats"], "heads": [[0] * 4, [0]]})
    states = network.shared.encoder("entities", network.tasks["entities"].features.encode(as_table(frame)))
    original, tokenizer = (
        each.from_pretrained(encoder) for each in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    first, second = (original(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in frame.tokens)
    torch.testing.assert_close(states, torch.cat([first[[1, 2, 4, 5]], second[[1]]]), atol=1e-5, rtol=0)


def test_by_default_only_the_word_embeddings_are_frozen(train, encoder, tmp_path):
    saved = load_file(train(pretrained_job(tmp_path, encoder, "intent")).model + "/weights.safetensors")
    original = load_file(encoder / "model.safetensors")
    same = {
        name for name, tensor in original.items() if torch.equal(saved[f"shared.encoder.transformer.{name}"], tensor)
    }
    assert {name for name in same if not name.startswith("pooler")} == {"embeddings.word_embeddings.weight"}


def test_a_name_that_is_not_there_or_a_missing_extra(train, tmp_path, monkeypatch):
    job = pretrained_job(tmp_path, "nobody/no-such-model", "intent")
    with pytest.raises(shardfit.InputError, match="pretrained is 'nobody/no-such-model', which cannot be loaded"):
        train(job)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(shardfit.InputError, match=r"needs the package transformers.*\[pretrained\]"):
        train(job)


def with_weights(change):
    def spoil(folder):
        path = folder / "model.safetensors"
        save_file({name: each.clone() for name, each in change(load_file(path)).items()}, folder / "new")
        (folder / "new").replace(path)

    return spoil


def with_settings(**changes):
    def spoil(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return spoil


SPOILT = {
    "other names": (with_weights(lambda all_: {f"net.{name}": each for name, each in all_.items()}), "at random"),
    "more layers": (with_settings(num_hidden_layers=2), "at random: 'encoder.layer.1"),
    "other shapes": (with_settings(intermediate_size=48), "at random: 'encoder.layer.0.intermediate"),
    "cut short": (lambda folder: (folder / "model.safetensors").write_bytes(b"12345678"), "cannot be loaded"),
    "another tokenizer": (with_settings(vocab_size=10), "its tokenizer has .* pieces"),
    "no tokenizer": (
        lambda folder: [each.unlink() for each in [*folder.glob("tokenizer*"), folder / "vocab.txt"]],
        "cannot be loaded",
    ),
}


@pytest.mark.parametrize("fault", SPOILT)
def test_a_checkpoint_that_does_not_fit_is_refused_before_training(train, encoder, tmp_path, fault):
    spoil, message = SPOILT[fault]
    spoil(copy := shutil.copytree(encoder, tmp_path / "bert"))
    job = pretrained_job(tmp_path, copy, "intent")
    with pytest.raises(shardfit.InputError, match=f"model.encoder.pretrained is .*{message}"):
        train(job)
    assert not log_entries(job["store"])


def test_a_pooler_may_be_missing_and_the_librarys_log_is_left_alone(train, encoder, tmp_path):
    from transformers import logging

    copy = shutil.copytree(encoder, tmp_path / "bert")
    with_weights(lambda all_: {name: each for name, each in all_.items() if "pooler" not in name})(copy)
    logging.set_verbosity_warning()
    logging.enable_progress_bar()
    assert train(pretrained_job(tmp_path, copy, "intent"), "training.max_epochs=1").epochs == 1
    assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == (logging.WARNING, True)


def test_xlnet_which_has_no_limit_of_positions_and_subtracts_its_mask(train, encoder, tmp_path):
    import transformers

    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(encoder), tmp_path / "xlnet"
    tokenizer.save_pretrained(folder)
    sizes = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16}
    original = transformers.XLNetModel(transformers.XLNetConfig(vocab_size=len(tokenizer), **sizes)).eval()
    original.save_pretrained(folder)
    result = train(pretrained_job(tmp_path, folder, "entities", freeze="all"), "training.max_epochs=1")
    network = shardfit.load(result.model).network
    frame = pd.DataFrame({"tokens": ["book to Oslo", "seat"], "heads": [[0] * 3, [0]]})
    states = network.shared.encoder("entities", network.tasks["entities"].features.encode(as_table(frame)))
    alone = [original(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0, 1:-1] for text in frame.tokens]
    torch.testing.assert_close(states, torch.cat(alone), atol=1e-5, rtol=0)
