"""Small made-up travel requests, with intents, entities and heads, and jobs that learn them."""

import random
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

CITIES = ["Oslo", "Lima", "Cairo", "New York", "San Jose", "Kyiv", "Perth", "Cape Town", "Quito", "Hanoi"]
DAYS = ["monday", "tuesday", "friday", "sunday", "today"]
VERBS = {"book": "booking", "reserve": "booking", "cancel": "refund", "refund": "refund", "price": "fare"}


@dataclass
class Request:
    intent: str
    # Each is (word, POS, entity, relation, head), with heads counted from 0 and -1 for the root.
    tokens: list

    @property
    def words(self):
        return [token[0] for token in self.tokens]


def requests(count, seed=0):
    chance, made = random.Random(seed), []
    for _ in range(count):
        verb = chance.choice(list(VERBS))
        tokens = [
            (verb, "VERB", "O", "root", -1),
            (chance.choice(["flights", "trains", "seats"]), "NOUN", "O", "obj", 0),
        ]
        for word in chance.sample(["from", "to", "via"], chance.randint(1, 3)):
            city, first = chance.choice(CITIES).split(), len(tokens) + 1
            tokens.append((word, "ADP", "O", "case", first))
            tokens += [
                (city[0], "PROPN", "B-city", "nmod", 1),
                *((each, "PROPN", "I-city", "flat", first) for each in city[1:]),
            ]
        if chance.random() < 0.5:
            tokens.append((chance.choice(DAYS), "NOUN", "B-day", "obl", 0))
        made.append(Request(VERBS[verb], tokens))
    return made


def as_columns(sentences, line=lambda word, pos, entity, relation, head: f"{word}\t{entity}"):
    return "".join("".join(line(*token) + "\n" for token in each.tokens) + "\n" for each in sentences)


def as_pairs(sentences):
    return as_columns(sentences, lambda *token: " ".join(map(str, token)))


def as_conllu(sentences):
    return "".join(
        f"# text = {' '.join(each.words)}\n"
        + "".join(
            f"{number}\t{word}\t_\t{pos}\t_\t_\t{head + 1}\t{relation}\t_\t_\n"
            for number, (word, pos, _, relation, head) in enumerate(each.tokens, start=1)
        )
        + "\n"
        for each in sentences
    )


def as_frame(sentences):
    return pd.DataFrame(
        {"message": [" ".join(each.words) for each in sentences], "intent": [each.intent for each in sentences]}
    )


def text_job(folder, *names, count=160, **model):
    """A job with any of the tasks intent, entities and relations, each with a test file."""
    folder.mkdir(exist_ok=True)
    for split, sentences in {"train": requests(count), "test": requests(40, seed=1)}.items():
        as_frame(sentences).to_csv(folder / f"{split}.csv", index=False)
        (folder / f"{split}.conll").write_text(as_columns(sentences))
        (folder / f"{split}.conllu").write_text(as_conllu(sentences))

    def files(suffix):
        return {split: str(folder / f"{split}.{suffix}") for split in ("train", "test")}

    tasks = {
        "intent": {"type": "text", "text": "message", "target": "intent", **files("csv")},
        "entities": {"type": "tagging", "inference": "viterbi", **files("conll")},
        "relations": {"type": "dual", "target": "deprel", **files("conllu")},
    }
    return {
        "name": "requests",
        "store": str(folder / "store"),
        "tasks": {name: tasks[name] for name in names},
        "model": {"encoder": {"hidden": [16], "word_size": 16, "character_state": 4, "ngram_size": 16}} | model,
        "training": {"max_epochs": 1, "batch_size": 16, "optimizer": {"lr": 0.02}},
        "compute": {"engine": "inline", "device": "cpu"},
        "tracking": {"report": False, "artifacts": False},
    }


def as_table(frame):
    return pa.table({"tokens": frame.tokens.str.split().tolist(), "heads": frame.heads.tolist()})
