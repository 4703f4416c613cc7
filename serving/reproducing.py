"""Whether a module that was loaded still predicts what it did when it was saved."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from shardfit.core.errors import InputError, listed
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.predicting import (
    ANSWERED_ITEMS,
    Answers,
    Sample,
    answers_of,
    answers_to,
    columns_of,
    differing_columns,
    few_items,
)
from shardfit.learning.runtime.devices import full_float32
from shardfit.learning.runtime.generators import own_generators, seed_generators
from shardfit.storage.models.model_folder import StoredClass

_MADE_UP_ROWS = 4


def with_answers(origin: StoredClass, learner: ModuleLearner, root: str | None) -> StoredClass:
    """Return the stored record of a module with its predictions added, which loading must later reproduce.

    They are made on the CPU, for a made-up batch and for its sample files, whose names start at `root`.
    """
    if not (learner.method("predict") and origin.traits.runs_on_cpu):
        return origin.model_copy(update={"samples": ()})
    answers = {each.name: _steady(partial(_sample_answers, origin, learner, root, each)) for each in origin.samples}
    made_up = _steady(partial(_made_up_answers, origin, learner)) if origin.traits.batch is not None else {}
    return origin.model_copy(update={"answers": answers, "made_up_answers": made_up})


def check_answers(origin: StoredClass, learner: ModuleLearner, root: str | None) -> bool:
    """Raise `InputError` unless a module still predicts what it did when saved. Return whether a sample was read.

    Predictions were recorded for a made-up batch, and for samples, which are the first bytes of some of its data files.
    A sample is skipped if its file under `root` is gone or now starts differently.
    """
    has_read_a_sample = False
    with own_generators(), full_float32():
        for sample in origin.samples:
            then = origin.answers.get(sample.name)
            if not then:
                continue
            now = _sample_answers(origin, learner, root, sample, 0)
            if now is not None:
                _require_same(then, now, sample.name)
                has_read_a_sample = True
        if origin.made_up_answers:
            _require_same(origin.made_up_answers, _made_up_answers(origin, learner, 0), "a made-up batch")
    return has_read_a_sample


def try_on_its_device(origin: StoredClass, learner: ModuleLearner) -> None:
    """Predict for a made-up batch where the module now lies, so that a device that fails shows before serving.

    A module that did not take that batch on the CPU is not tried.
    """
    if origin.made_up_answers:
        with own_generators():
            _made_up_answers(origin, learner, 0)


def _sample_answers(
    origin: StoredClass, learner: ModuleLearner, root: str | None, sample: Sample, seed: int
) -> Answers | None:
    """Predict for a few items of a file that was sampled in training, or return None if it is no longer there."""
    with sample.laid_out(Path(root or "", sample.name)) as path:
        if path is None:
            return None
        return answers_to(learner, few_items(learner, [path], ANSWERED_ITEMS // len(origin.samples), seed), seed)


@torch.no_grad()
def _made_up_answers(origin: StoredClass, learner: ModuleLearner, seed: int) -> Answers:
    """Predict for a made-up batch that has the shapes of a real one."""
    batch = origin.traits.made_up_batch(_MADE_UP_ROWS)
    seed_generators(seed)
    return answers_of(columns_of(learner.eval().predict(batch), _MADE_UP_ROWS))


def _steady(answer: Callable[[int], Answers | None]) -> Answers:
    """Call `answer` with two seeds, and keep the output columns that are the same, and so are not random.

    If it fails there are none, since a module need not take a made-up batch, or half a file.
    """
    with suppress(InputError):
        first = answer(0) or {}
        second = answer(1) or {}
        return {name: values for name, values in first.items() if second.get(name) == values}
    return {}


def _require_same(then: Answers, now: Answers, subject: str) -> None:
    """Raise an `InputError` that names the output columns in which today's predictions differ from the saved ones."""
    if columns := differing_columns(then, now):
        raise InputError(f"It no longer predicts the {listed(columns, 3)} that it did for {subject}.")
