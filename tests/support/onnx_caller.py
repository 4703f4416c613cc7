"""A program that uses an exported model by its description alone, and knows nothing of shardfit."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import tokenizers


class Exported:
    def __init__(self, path):
        self.notes = json.loads(Path(f"{path}.json").read_text())
        self.inputs, self.output = self.notes["inputs"], self.notes["output"]
        self._session = onnxruntime.InferenceSession(path)

    def on_table(self, frame):
        feeds = {}
        if numbers := self.inputs.get("numbers"):
            for name in numbers["dates"]:
                moments = pd.to_datetime(frame[name])
                if moments.dt.tz:
                    moments = moments.dt.tz_convert(numbers["zones"].get(name, moments.dt.tz)).dt.tz_localize(None)
                frame = frame.assign(**_date_parts(name, moments))
            frame = frame.assign(**{name: frame[name].dt.total_seconds() for name in numbers["durations"]})
            feeds["numbers"] = frame[numbers["columns"]].to_numpy(float)
        if categories := self.inputs.get("categories"):
            ids = [_ids(each["levels"], frame[each["name"]].fillna("").str.strip()) for each in categories["columns"]]
            feeds["categories"] = np.stack(ids, axis=1)
        if texts := self.inputs.get("texts"):
            feeds["texts"] = _padded_ngrams(frame, **texts)
        if "pieces" in self.inputs:
            names, (row,) = self.notes["rows"]["texts"], frame.fillna("").to_dict("records")
            feeds |= self._pieces("\n".join(f"{name}: " * (len(names) > 1) + row[name] for name in names), None)
        return self._session.run([self.output["name"]], feeds)[0]

    def on_text(self, text):
        if "pieces" in self.inputs:
            return self._run(self._pieces(text.strip(), None))[0]
        return self._run(self._words(re.findall(self.notes["rows"]["pattern"], text.strip()) or [""]))[0]

    def on_tokens(self, tokens, heads):
        feeds = self._pieces(" ".join(tokens), tokens) if "pieces" in self.inputs else self._words(tokens)
        scores = self._run(feeds | {"heads": np.array(heads)})
        path = _best_path(scores, **self.output["crf"]) if "crf" in self.output else scores.argmax(axis=1)
        return [self.output["labels"][label] for label in path]

    def _run(self, feeds):
        return self._session.run(None, {name: feeds[name] for name in self.inputs})[0]

    def _words(self, tokens):
        known = {name: each.get("vocabulary", []) for name, each in self.inputs.items()}
        return {
            "words": _ids(known.get("words", []), map(str.lower, tokens)),
            "ngrams": _ids(known.get("ngrams", []), _ngrams(tokens)),
            "characters": self._characters(tokens, **self.inputs["characters"]) if "characters" in known else None,
        }

    def _characters(self, tokens, holds, vocabulary):
        length = int(re.search(r"tokens, (\d+)", holds)[1])
        spelled = [each if len(each) <= length else each[: length // 2] + each[-length // 2 :] for each in tokens]
        characters = [_ids(vocabulary, each or " ") for each in spelled]
        return np.stack([np.pad(each, (0, length - len(each)), constant_values=-1) for each in characters])

    def _pieces(self, text, tokens):
        notes = self.inputs["pieces"]
        encoded = tokenizers.Tokenizer.from_str(json.dumps(notes["tokenizer"])).encode(text, add_special_tokens=False)
        ids, size = encoded.ids or [notes["filler"]], min(notes["window"], max(len(encoded.ids), 1))
        starts = [*range(0, len(ids) - size, notes["stride"]), len(ids) - size]
        windows = np.array([[*notes["opening"], *ids[start : start + size], *notes["closing"]] for start in starts])
        takes_over = [(start + before + size) // 2 for before, start in itertools.pairwise(starts)]
        owners = np.searchsorted(takes_over, np.arange(len(ids)), "right")
        kept = owners * windows.shape[1] + len(notes["opening"]) + np.arange(len(ids)) - np.array(starts)[owners]
        if tokens:
            offsets = np.cumsum([0, *(len(token) + 1 for token in tokens[:-1])])
            kept = kept[[encoded.char_to_token(offset) for offset in offsets]]
        return {"pieces": windows, "kept": kept}


def _ngrams(tokens):
    marked = [f"<{token.lower()}>" for token in tokens]
    runs = [word[at : at + 4] for word in marked if len(word) > 4 for at in range(len(word) - 3)]
    return [*marked, *map(str.__add__, marked, marked[1:]), *runs]


def _padded_ngrams(frame, holds, columns, pattern):
    cells = [
        np.unique(_ids(column["vocabulary"], _ngrams(re.findall(pattern, row[column["name"]].strip()) or [""])))
        for row in frame.fillna("").to_dict("records")
        for column in columns
    ]
    longest = max(map(len, cells))
    return np.stack([np.pad(each, (0, longest - len(each))) for each in cells]).reshape(len(frame), len(columns), -1)


def _date_parts(name, moments):
    parts = {
        "days": (moments - pd.Timestamp(0)) / pd.Timedelta(days=1),
        "month": moments.dt.month,
        "day": moments.dt.day,
        "weekday": moments.dt.day_of_week,
        "hour": (moments - moments.dt.normalize()) / pd.Timedelta(hours=1),
    }
    return {f"{name} ({part})": values for part, values in parts.items()}


def _ids(entries, values):
    places = {entry: place for place, entry in enumerate(entries, start=1)}
    return np.array([places.get(value, 0) for value in values], dtype=np.int64)


def _best_path(scores, first, last, transitions):
    paths = [(start + score, [label]) for label, (start, score) in enumerate(zip(first, scores[0], strict=True))]
    for row in scores[1:]:
        paths = [
            max((total + transitions[path[-1]][label] + score, [*path, label]) for total, path in paths)
            for label, score in enumerate(row)
        ]
    return max((total + last[path[-1]], path) for total, path in paths)[1]
