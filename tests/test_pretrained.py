import shutil
import sys
from itertools import chain

import pandas as pd
import pytest
import torch
from corpus import as_frame, as_table, requests, text_job
from safetensors.torch import load_file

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
