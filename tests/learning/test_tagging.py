import itertools
import operator
from functools import reduce

import pyarrow as pa
import pytest
import torch
from hypothesis import given, strategies as st
from seqeval.metrics import f1_score as span_f1
from sklearn import metrics as oracle
from torch import nn

from shardfit.learning.inputs.pretrained import windows_over
from shardfit.learning.inputs.recurrent import BidirectionalRnn
from shardfit.learning.targets.crf import Crf
from shardfit.learning.targets.tags import TagTarget

lengths_lists = st.lists(st.integers(1, 4), min_size=1, max_size=4)


@given(lengths_lists, st.integers(0, 1000))
def test_the_crf_equals_brute_force(lengths, seed):
    torch.manual_seed(seed)
    crf, scores, labels = Crf("abc"), torch.randn(sum(lengths), 3), torch.randint(3, (sum(lengths),))
    for parameter in crf.parameters():
        nn.init.normal_(parameter)
    likelihood, best = 0.0, []
    for rows, truth in zip(scores.split(lengths), labels.split(lengths), strict=True):
        paths = {
            path: crf.first[path[0]]
            + sum(row[label] for row, label in zip(rows, path, strict=True))
            + sum(crf.transitions[pair] for pair in itertools.pairwise(path))
            + crf.last[path[-1]]
            for path in itertools.product(range(3), repeat=len(rows))
        }
        likelihood += paths[tuple(truth.tolist())] - torch.stack(list(paths.values())).logsumexp(0)
        best += max(paths, key=paths.get)
    torch.testing.assert_close(crf.log_likelihood(scores, labels, torch.tensor(lengths)), likelihood, atol=1e-4, rtol=0)
    assert crf.viterbi(scores, torch.tensor(lengths)).tolist() == best


KNOWN = ("B-a", "B-b-c", "E-a", "I-a", "I-b-c", "O", "S-a")
pairs = st.tuples(st.sampled_from([*KNOWN, "O", "O", "B-new", "I-new"]), st.sampled_from(KNOWN))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("parts", [1, 2, 7])
@given(st.lists(st.lists(pairs, min_size=1, max_size=8), min_size=7, max_size=12))
def test_token_metrics_equal_seqeval_and_scikit_learn_however_the_sentences_are_cut(parts, sentences):
    target = TagTarget(labels=KNOWN)

    def tally(some):
        examples = target.for_scoring(pa.chunked_array([[[truth for truth, _ in each] for each in some]]))
        outputs = torch.eye(len(KNOWN))[[KNOWN.index(guess) for each in some for _, guess in each]]
        lengths = {"tokens.lengths": torch.tensor(list(map(len, some)))}
        return target.decoder(viterbi=False).tally(outputs, examples | lengths)

    metrics = reduce(operator.add, (tally(sentences[part::parts]) for part in range(parts))).metrics()
    truths, guesses = ([[pair[side] for pair in each] for each in sentences] for side in (0, 1))
    flat = [list(itertools.chain(*each)) for each in (truths, guesses)]
    marked = sorted({*KNOWN, "B-new", "I-new"} - {"O"})
    assert metrics["span_f1"] == pytest.approx(span_f1(truths, guesses))
    assert metrics["token_f1"] == pytest.approx(oracle.f1_score(*flat, labels=marked, average="micro"))
    assert metrics["accuracy"] == pytest.approx(oracle.accuracy_score(*flat))
    assert metrics["f1"] == pytest.approx(oracle.f1_score(*flat, average="macro"))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@given(lengths_lists)
def test_padding_reaches_no_state(cell, lengths):
    rnn, entries = BidirectionalRnn(cell, 3, 4, layers=2), torch.randn(sum(lengths), 3)
    ahead, back = rnn(entries, torch.tensor(lengths))
    torch.testing.assert_close(ahead, torch.cat([rnn.ahead(each)[0] for each in entries.split(lengths)]))
    torch.testing.assert_close(back, torch.cat([rnn.back(each.flip(0))[0].flip(0) for each in entries.split(lengths)]))


@given(st.integers(1, 200), st.integers(2, 50))
def test_windows_keep_every_piece_once(length, window):
    windows = list(windows_over(length, window))
    assert [piece for _, kept in windows for piece in kept] == list(range(length))
    assert all(len(seen) <= window and set(kept) <= set(seen) for seen, kept in windows)
