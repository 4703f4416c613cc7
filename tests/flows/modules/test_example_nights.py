"""Four examples, unattended: three nights of growing data, shuffled labels, a rollback and requests over HTTP."""

import shutil
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from endpoints import ask, endpoint

import shardfit
from shardfit.flows.retraining.stops import BrokenDataError

EXAMPLES = Path(__file__).parents[3] / "configs" / "examples"
VERBS = {"book": "booking", "cancel": "cancelling", "refund": "refunds", "track": "tracking"}
FILLERS = ["my", "the", "flight", "train", "seat", "today", "please", "to", "oslo", "lima"]
STORIES = [line.lower().replace(".", " .").split() for line in (EXAMPLES / "stories.txt").read_text().splitlines()]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*VERBS, *FILLERS, *chain(*STORIES)})]


def requests_of(draws, day):
    """A fourth intent comes on the second day."""
    verbs = draws.choice(list(VERBS)[: 3 if day == 1 else 4], 200)
    messages = [" ".join([verb, *draws.choice(FILLERS, 4)]) for verb in verbs]
    return pd.DataFrame({"message": messages, "intent": [VERBS[verb] for verb in verbs]})


def words_of(draws, day):
    """A language model's labels are all its words, so each has a row, with the number of its line."""
    lines = STORIES[130 * (day - 1) % 390 :][:130]
    return pd.DataFrame(
        [(number, word) for number, line in enumerate(lines) for word in line], columns=["line", "word"]
    )


def views_of(draws, day):
    viewers = draws.integers(0, 40 + 20 * day, 1500)
    films = draws.integers(0, 8 + 2 * day, 1500) * 10 + viewers % 10
    return pd.DataFrame({"viewer": [f"v{each}" for each in viewers], "film": [f"f{each}" for each in films]})


def loads_of(draws, day):
    return pd.DataFrame({"load": 500 + 20 * day + 120 * np.sin(np.arange(480) * np.pi / 12) + draws.normal(0, 10, 480)})


def write_base(folder, make):
    folder.mkdir()
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    torch.manual_seed(0)
    make().save_pretrained(folder)


def bert():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    return transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **sizes))


def gpt():
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(WORDS), **sizes))


# The rows of a day, the base model, further settings, and a row to predict.
NIGHTS = {
    "intents": (requests_of, bert, {"options": "{base: base, lr: 0.01}"}, {"message": "track my flight"}),
    "lora": (words_of, gpt, {"options.base": "base"}, {"text": "The miller borrowed a lantern."}),
    "towers": (views_of, None, {}, {"viewer": "v3"}),
    "demand": (loads_of, None, {}, {"loads": list(range(500, 524))}),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", NIGHTS)
def test_three_nights_shuffled_labels_and_a_rollback(cli, tmp_path, name):
    rows_of, base, own, row = NIGHTS[name]
    for suffix in ("py", "yaml"):
        shutil.copy(EXAMPLES / f"{name}.{suffix}", tmp_path)
    if base:
        write_base(tmp_path / "base", base)
    config = tmp_path / f"{name}.yaml"
    (task,) = shardfit.load_config(config).tasks
    settings = [f"tasks.{task}.{key}={value}" for key, value in (own | {"train": "day-*.csv"}).items()]
    settings += ["compute.engine=inline", "tracking={report: false, artifacts: false}", "training.batch_size=16"]
    if name == "lora":
        settings += ["training={max_epochs: 8, optimizer: {lr: 0.03}}"]
    draws = np.random.default_rng(0)

    def write_day(day, *, shuffled=False):
        frame = rows_of(draws, day)
        if shuffled:
            frame.iloc[:, -1] = draws.permutation(frame.iloc[:, -1])
        if name == "lora":
            (tmp_path / f"day-{day}.csv").write_text("\n".join(frame.groupby("line").word.agg(" ".join)))
        else:
            frame.to_csv(tmp_path / f"day-{day}.csv", index=False)

    answers = {}
    for day in (1, 2, 3):
        write_day(day)
        night = shardfit.retrain(config, settings)
        assert (night.decision, night.version) == ("promoted", day), night.reason
        answers[day] = {"version": day, "predictions": shardfit.load(config, overrides=settings).predict([row])}
    if name == "intents":
        assert [answers[day]["predictions"][0]["intent"] == "tracking" for day in answers] == [False, True, True]

    for days in ([4], [1, 2, 3, 4]):
        for day in days:
            write_day(day, shuffled=True)
        with suppress(BrokenDataError):
            night = shardfit.retrain(config, settings)
            assert night.version == 3, night.reason
    with endpoint(config, *settings) as client:
        assert ask(client, [row]).json() == answers[3]
    assert cli("rollback", config, *(word for each in settings for word in ("--set", each)))[0] == 0
    with endpoint(config, *settings) as client:
        assert ask(client, [row]).json() == answers[2]
