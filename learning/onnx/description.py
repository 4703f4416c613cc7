"""The description that goes beside an ONNX file: all that its caller must do before and after it."""

import json
from functools import singledispatch
from typing import Any

from shardfit.learning.inputs.pretrained import SubwordFeatures
from shardfit.learning.inputs.readings import DATE_PARTS, NO_ZONE
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.text_columns import TextTableFeatures
from shardfit.learning.inputs.text_features import CHARACTERS_PER_NGRAM, SPELLING_LENGTH, WORD, WordFeatures
from shardfit.learning.onnx.graphs import Graph
from shardfit.learning.targets.tags import Tagger

_ID = "An id is the place in `vocabulary`, counted from 1, and 0 for what it lacks."
_INPUTS = {
    "numbers": "float64 [rows, columns]: the values of `columns` as they are, with NaN where one is missing "
    "or infinite. Those in `booleans` are 1 for true and 0 for false. Each column of `dates` gives one for each of "
    "`date_parts`, named as in `sold (month)`, on the clock of its zone in `zones`. A time with no zone, and "
    "any in a column that `zones` lacks, is taken as it is written. Those in `durations` are in seconds, a time of day "
    "since midnight. 12% is 0.12.",
    "categories": "int64 [rows, columns]: for each of `columns`, the value's place in its `levels`, counted from 1, "
    "and 0 for what they lack. First trim the value, compose its accents (NFC), write a missing one as the empty "
    "text, a no-break space as a space, a number in its shortest form (1.0 and +1 are 1, 1.50 is 1.5), a date without "
    "midnight, and True, TRUE, False and FALSE in lower case. A number that `levels` lack takes the place of the only "
    "one that equals it, as 1001 does of 01001.",
    "words": f"int64 [tokens]: the id of each token in lower case. {_ID}",
    "vectors": f"int64 [tokens]: the id of each token as it is, or if that is 0, in lower case. {_ID}",
    "characters": f"int64 [tokens, {SPELLING_LENGTH}]: the ids of each token's characters, filled up with -1. Of a "
    f"longer token take the first and the last {SPELLING_LENGTH // 2}, and for an empty one a space. {_ID}",
    "pos": f"int64 [tokens]: the id of each token's part of speech. {_ID}",
    "entities": f"int64 [tokens]: the id of each token's entity tag. {_ID}",
    "ngrams": "int64 [ngrams]: write each token in lower case between < and >. Take the ids of these, of each two "
    f"neighbours joined, and of every run of {CHARACTERS_PER_NGRAM} characters in those that are longer than "
    f"{CHARACTERS_PER_NGRAM}. {_ID}",
    "texts": "int64 [rows, columns, ngrams]: for each of `columns`, the distinct ids of its text's n-grams, filled up "
    "with 0. Trim the text and compose its accents (NFC). Its tokens are the Unicode matches of `pattern`, or one "
    "empty token if there are none or it is missing. Write each in lower case between < and >. The n-grams are these, "
    f"each two neighbours joined, and every run of {CHARACTERS_PER_NGRAM} characters in those that are longer than "
    f"{CHARACTERS_PER_NGRAM}. {_ID}",
    "heads": "int64 [tokens]: the position of each token's head, counted from 0, and -1 for the root.",
    "pieces": "int64 [windows, pieces]: encode the text, or the tokens joined by spaces, with `tokenizer` (the format "
    "of Hugging Face's tokenizers) and no special tokens; if that gives nothing, take `filler`. Up to `window` pieces "
    "are one window. Of more, a window of that length starts at every multiple of `stride` that leaves pieces after "
    "it, and a last one ends with the text. Put `opening` before each window and `closing` after it.",
    "kept": "int64 [tokens]: where in the flattened `pieces` to read states: for a text every piece of its own, and "
    "for tokens the first piece of each, or that of the token before if it has none. Where two windows overlap, the "
    "later one counts from the middle of the overlap, rounded down.",
}
_OUTPUTS = {
    "probabilities": "float32 [rows, labels]: the probability of each of `labels`. The prediction is the likeliest. "
    "But if `thresholds` has a label, that one is predicted from that probability up, and the other below it.",
    "label_probabilities": "float32 [rows, labels]: the probability of each of `labels`. Each is predicted from its "
    "value in `thresholds` up.",
    "prediction": "float64 [rows]: the predicted value, in the target's own unit.",
    "predictions": "float64 [rows, columns]: the predicted value and then its quantiles, as `columns` names them, in "
    "the target's own unit.",
    "scores": "float32 [tokens, labels]: each token's score for each of `labels`. With no `crf`, the highest wins. "
    "With one, take the path with the highest sum of scores, `first` of its first label, `last` of its last, and "
    "`transitions[a][b]` for each label b after a.",
}


def describe(graph: Graph) -> dict[str, Any]:
    """Describe a graph's inputs and output, as the JSON that goes beside its file."""
    details = _details(graph.schema.features, graph)
    output: dict[str, Any] = {"name": graph.output, "holds": _OUTPUTS[graph.output]}
    if labels := graph.schema.target.labels:
        output["labels"] = labels
    if columns := graph.schema.target.value_columns:
        output["columns"] = columns
    if thresholds := graph.schema.target.thresholds():
        output["thresholds"] = thresholds
    decoder = graph.layers.decoder
    if isinstance(decoder, Tagger) and decoder.crf:
        output["crf"] = {name: scores.tolist() for name, scores in decoder.crf.named_parameters()}
    return {
        "task": graph.task,
        "type": graph.schema.settings.type,
        "rows": details["rows"],
        "inputs": {name: {"holds": _INPUTS[name], **details.get(name, {})} for name in graph.axes},
        "output": output,
    }


@singledispatch
def _details(features: object, graph: Graph) -> dict[str, Any]:
    """Say how rows are passed, and give for each input the values that its description refers to."""
    raise TypeError(f"{type(features).__name__} has no description.")


@_details.register
def _table_details(features: Features, graph: Graph) -> dict[str, Any]:
    """Describe how a table's rows are passed, with the names, date parts and levels of its columns."""
    zones = {each.name: graph.schema.settings.read.timezone or each.zone for each in features.readings.dates}
    return {
        "rows": {
            "holds": "A call takes any number of rows. Values in `missing` count as missing.",
            "missing": graph.schema.settings.read.missing,
        },
        "numbers": {
            "columns": [column.name for column in features.numbers],
            "booleans": features.readings.booleans,
            "dates": [column.name for column in features.readings.dates],
            "date_parts": DATE_PARTS,
            "zones": {name: zone for name, zone in zones.items() if zone not in (None, NO_ZONE)},
            "durations": [name for name in features.readings.durations if name in features.names],
        },
        "categories": {"columns": [{"name": each.name, "levels": each.levels} for each in features.categories]},
    }


@_details.register
def _text_table_details(features: TextTableFeatures, graph: Graph) -> dict[str, Any]:
    """Describe a table's inputs, and add the n-gram vocabularies or the tokenizer of its text columns."""
    details = _table_details(features, graph)
    if features.subwords is None:
        columns = [{"name": each.name, "vocabulary": each.ngrams} for each in features.texts]
        return details | {"texts": {"columns": columns, "pattern": WORD.pattern}}
    holds = (
        "A call takes one row. Values in `missing` count as missing. Its text is that of `texts`, trimmed, in NFC, and "
        "empty if missing. Of several columns, each has a line, which starts with its name, a colon and a space."
    )
    rows = details["rows"] | {"holds": holds, "texts": [each.name for each in features.texts]}
    return details | _subword_details(features.subwords, graph) | {"rows": rows}


@_details.register
def _word_details(features: WordFeatures, graph: Graph) -> dict[str, Any]:
    """Describe how a text or a sentence is passed to the built-in encoder, with each vocabulary."""
    rows = _one_at_a_time(graph)
    if graph.schema.settings.text:
        rows["holds"] += " Its tokens are the Unicode matches of `pattern`, or one empty token if there are none."
        rows["pattern"] = features.word.pattern
    return {"rows": rows, **{name: {"vocabulary": entries} for name, entries in features.vocabularies.items()}}


@_details.register
def _subword_details(features: SubwordFeatures, graph: Graph) -> dict[str, Any]:
    """Describe how a text is passed to a pretrained encoder, with its tokenizer and the size of its windows."""
    window = graph.shared.encoder.window  # type: ignore[union-attr]
    pieces = features.model_dump(include={"opening", "closing", "filler"})
    pieces |= {"window": window, "stride": max(window // 2, 1), "tokenizer": json.loads(features.tokenizer)}  # type: ignore[operator]
    return {"rows": _one_at_a_time(graph), "pieces": pieces}


def _one_at_a_time(graph: Graph) -> dict[str, str]:
    """Say how a graph that takes one text or sentence at a time is called."""
    if column := graph.schema.settings.text:
        return {"holds": "A call takes one text, trimmed and in NFC, from `column`.", "column": column}
    features = graph.schema.features
    if isinstance(features, WordFeatures) and not features.has_composed_words:
        return {"holds": "A call takes the tokens of one sentence."}
    return {"holds": "A call takes the tokens of one sentence, in NFC."}
