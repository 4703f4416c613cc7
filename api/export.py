"""Exporting a task of a model to ONNX. A file is written only if ONNX Runtime agrees with the model."""

import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from shardfit.configs.loading import ConfigSource
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, ShardfitError
from shardfit.core.extras import import_extra
from shardfit.core.locations import anchored
from shardfit.learning.inputs.number_matrix import as_column
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.text_columns import TextColumn, TextTableFeatures
from shardfit.learning.networks.network import Network
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.onnx.description import describe
from shardfit.learning.onnx.graphs import Graph
from shardfit.learning.onnx.modules import PredictGraph
from shardfit.learning.onnx.text_tables import graph_of
from shardfit.model import load
from shardfit.serving.module_model import ModuleModel
from shardfit.serving.output_files import output_file, require_suffix
from shardfit.serving.trained_model import Model, choose_task

_TOLERANCE = 1e-4
_OPSET = 18
_WORDS_PER_TEXT = 30
_MISSING_SHARE = 0.1
# The first probe is traced. The sizes differ, so that a size which got fixed in the graph shows.
_TASK_PROBE_SIZES = (700, 37, 1)
_MODULE_PROBE_SIZES = (3, 5, 1)
# How many of a model's own words and n-grams the made-up texts draw from.
_KNOWN_WORDS = 100
_KNOWN_NGRAMS = 300
_PROBE_WORDS = ("the", "Report", "of", "3", "March", "was", "late", ",", "uncharacteristically", "so", "it", "?")


class _Export(NamedTuple):
    """An ONNX file, the description of its inputs and outputs, and how far it is from the model on each probe."""

    content: bytes
    description: dict[str, Any]
    gaps: list[float]


def export_onnx(model: Model | ConfigSource, output: str | os.PathLike[str], task: str | None = None) -> float:
    """Write a model as an ONNX file, after checking that ONNX Runtime agrees with it.

    Args:
        model: An open model, or whatever `load` opens.
        output: A path or URL that ends in .onnx. The inputs and the output are described in that name plus .json.
        task: The task, if the model has several.

    Returns:
        The largest difference between ONNX Runtime and the model on made-up rows. For a regression it is in standard
        deviations of the target.

    Example:
        >>> gap = shardfit.export_onnx("income.yaml", "income.onnx")
    """
    require_suffix(os.fspath(output), ".onnx")
    runtime = import_extra("onnxruntime", extra="onnx", needed_by="Export")
    import_extra("onnxscript", extra="onnx", needed_by="Export")
    if not isinstance(model, Model | Config | Mapping | str | os.PathLike):
        raise InputError(
            f"export_onnx was given a {type(model).__name__}. Give it a model from shardfit.load, a model folder or a "
            "config. For a module of your own, use torch.onnx.export."
        )
    if not isinstance(model, Model):
        model = load(model)
    task = choose_task(model.tasks, task)
    exported = _export_module(model, runtime) if isinstance(model, ModuleModel) else _export_task(model, task, runtime)
    gap = float(np.max(exported.gaps))
    if np.isnan(gap) or gap > _TOLERANCE:
        raise ShardfitError(
            f"ONNX Runtime's outputs differ from the model's by {gap:.2g}, so nothing was written. Your module "
            "must not branch on the values or the number of its rows."
        )
    url = anchored(output, Path())
    notes = {"weights_sha256": model.weights_sha256, **exported.description}
    with output_file(url) as file, output_file(f"{url}.json") as beside:
        file.write(exported.content)
        beside.write(json.dumps(notes, ensure_ascii=False, indent=1).encode())
    return gap


def _export_task(model: Model, task: str, runtime: Any) -> _Export:
    """Export a built-in task, and try the file on made-up rows.

    The result has the file's bytes, a description of its inputs and output, and the `gaps`: for each trial batch, how
    far ONNX Runtime's output is from PyTorch's.
    """
    graph = graph_of(model.network, task)
    probes = [_made_up_rows(graph.schema, size) for size in _TASK_PROBE_SIZES]
    content = _trace(graph, graph.feeds(probes[0]), [graph.output], list(graph.axes.values()))
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    gaps = []
    for rows in probes:
        found = session.run(None, {name: each.numpy() for name, each in graph.feeds(rows).items()})[0]
        gaps.append(_task_gap(found, graph, model.network, rows))
    return _Export(content, describe(graph), gaps)


def _export_module(model: ModuleModel, runtime: Any) -> _Export:
    """Export a module of type torch, and try the file on made-up batches.

    The first batch is traced, and the others have other sizes, to show a size that got fixed in the graph. The result's
    `gaps` are the relative differences between ONNX Runtime and PyTorch, for each batch and output.
    """
    if model.origin.traits.batch is None:
        raise InputError(
            "The module's batches hold more than tensors and text, which ONNX cannot take. Collate into those."
        )
    probes = [model.origin.traits.made_up_batch(rows) for rows in _MODULE_PROBE_SIZES]
    graph = PredictGraph(model.learner, probes[0])
    with torch.no_grad():
        feeds = graph.feeds(probes[0])
        expected = [graph.outputs(batch) for batch in probes]
    axes = [dict.fromkeys(range(each.ndim), torch.export.Dim.AUTO) for each in feeds.values()]
    content = _trace(graph, feeds, list(expected[0]), axes)
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    gaps = []
    for batch, outputs in zip(probes, expected, strict=True):
        given = graph.feeds(batch)
        found = session.run(None, {each.name: given[each.name].numpy() for each in session.get_inputs()})
        for got, wanted in zip(found, outputs.values(), strict=True):
            gaps.append(_relative_gap(got, wanted.double().numpy()))
    described = {"inputs": _types_and_shapes(session.get_inputs()), "outputs": _types_and_shapes(session.get_outputs())}
    return _Export(content, described, gaps)


def _relative_gap(found: np.ndarray, expected: np.ndarray) -> float:
    """Measure the largest difference, as a share of the largest expected value if that is above 1."""
    if found.shape != expected.shape:
        return np.inf
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1))


def _types_and_shapes(nodes: Sequence[Any]) -> dict[str, Any]:
    """Describe each input or output of an ONNX session by its type and shape."""
    return {node.name: {"type": node.type, "shape": node.shape} for node in nodes}


def _trace(graph: torch.nn.Module, feeds: Mapping[str, torch.Tensor], outputs: list[str], axes: Sequence[Any]) -> bytes:
    """Trace the graph into an ONNX file.

    An input of a module that the outputs do not need, such as a batch's labels, is left out.
    """
    try:
        with _quiet():
            program = torch.onnx.export(
                graph,
                tuple(feeds.values()),
                input_names=list(feeds),
                output_names=outputs,
                dynamic_shapes=(tuple(axes),),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.errors.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"PyTorch cannot export this network: {cause} Use layers that ONNX has.") from error
    assert program is not None
    inputs = program.model.graph.inputs
    if isinstance(graph, PredictGraph):
        for unused in [each for each in inputs if not each.uses()]:
            inputs.remove(unused)
    for node in program.model.graph.all_nodes():
        # They hold stack traces, with this machine's paths.
        node.metadata_props.clear()
    return bytes(program.model_proto.SerializeToString())


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, which warns of its own internals. What counts is checked on its result."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.ERROR))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _task_gap(found: np.ndarray, graph: Graph, network: Network, rows: pa.Table) -> float:
    """Measure the largest difference between ONNX Runtime's outputs for these rows and the network's.

    For a regression it is in standard deviations of the target.
    """
    outputs = network.infer(graph.task, graph.schema.features.encode(rows))
    unit = getattr(graph.schema.target, "deviation", 1.0)
    expected = graph.finish(outputs).numpy()
    if found.shape != expected.shape:
        return np.inf
    return float(np.abs(found - expected).max() / unit)


def _made_up_rows(schema: TaskSchema, size: int) -> pa.Table:
    """Make up inputs to check an export on: `size` rows of a table, or one text or sentence of `size` words."""
    random = np.random.default_rng(size)
    if isinstance(schema.features, Features):
        return _made_up_table(schema.features, size, random)
    return _made_up_sentence(schema, size, random)


def _made_up_table(features: Features, size: int, random: np.random.Generator) -> pa.Table:
    """Make up rows with some missing numbers and unknown categories. With subwords, it is one row of `size` words."""
    rows = size
    texts = {}
    if isinstance(features, TextTableFeatures):
        length = _WORDS_PER_TEXT
        if features.subwords:
            length = size
            rows = 1
        texts = {column.name: _made_up_texts(column, rows, length, random) for column in features.texts}
    means = [each.mean for each in features.numbers]
    deviations = [each.deviation for each in features.numbers]
    values = random.normal(means, deviations, (rows, len(means)))
    is_missing = random.random(values.shape) < _MISSING_SHARE
    numbers = as_column(np.where(is_missing, np.nan, values))
    categories = {each.name: random.choice([*each.levels, "?"], rows) for each in features.categories}
    return pa.table(numbers | categories | texts)


def _made_up_sentence(schema: TaskSchema, length: int, random: np.random.Generator) -> pa.Table:
    """Make up one text or sentence of `length` words, with any tags and heads that the task reads."""
    vocabularies = getattr(schema.features, "vocabularies", {})
    known_words = vocabularies.get("words", ())[:_KNOWN_WORDS]
    words = random.choice([*_PROBE_WORDS, *known_words], length).tolist()
    if schema.settings.text:
        return pa.table({"text": [" ".join(words)]})
    columns = {"tokens": [words]}
    for name in ("pos", "entities"):
        if name in vocabularies:
            columns[name] = [random.choice(vocabularies[name], length).tolist()]
    if schema.settings.kind.inputs.has_heads:
        columns["heads"] = [random.integers(-1, length, length).tolist()]
    return pa.table(columns)


def _made_up_texts(column: TextColumn, rows: int, length: int, random: np.random.Generator) -> list[str]:
    """Make up texts. The first has `length` words, and the rest fewer."""
    words = [*_PROBE_WORDS, *(ngram.strip("<>") for ngram in column.ngrams[:_KNOWN_NGRAMS])]
    lengths = [length, *random.integers(length, size=rows - 1)]
    return [" ".join(random.choice(words, count)) for count in lengths]
