"""Modules that would train as something else are refused, with the way to write them."""

import os

import pytest
from own_modules import job_for, write_points
from samples import log_entries, settings_for

import shardfit

HEAD = """
import numpy as np, torch
from torch.nn import functional as F
from own_modules import Noise, Points
class Own(Noise):
    def __getitem__(self, row): return self.rows[row][0] + np.random.default_rng().random(), self.rows[row][1]
class Counted(Noise):
    loads = 0
    def __getitem__(self, row): self.loads += 1; return self.rows[row][0] * (self.loads < 999), self.rows[row][1]
WORDS, stack = {}, torch.utils.data.default_collate
NAMES = set('abcdefghijklmnop')
class Net(Points):
    """
DATASET = "def dataset(self, files, train):"


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("step = None", "has no method step"),
        ("def step(self, b): return {'cost': super().step(b)['loss']}", "with no 'loss'"),
        ("def predict(self, b): return {'y': b[0][:1]}", "returned 1 rows as 'y'"),
        ("def metrics(self, outputs): return {}", "metrics would never be called"),
        ("def on_train_batch_end(self, *_): pass", "'on_train_batch_end' would never be called"),
        ("def prepare(self, files, previous): return {}", "Put @staticmethod above it"),
        ("prepare = staticmethod(lambda files, previous: {'a': print})", "prepare returned cannot be stored"),
        ("def weights(self, dataset): return torch.ones(3)", r"the shape \(3,\) for 100 items"),
        (
            "def step(self, b): return {'loss': F.cross_entropy(self.layers(b[0]), b[1], None, None, 0, None, 'none')}",
            r"loss\[labels != 0\]",
        ),
        (f"{DATASET} return iter([])", "finds no item in its 2 files"),
        (f"{DATASET} return 7", "__len__ and __getitem__"),
        (f"{DATASET} self.count = len(files); return super().dataset(files, train)", r"sets self\.count"),
        (
            f"{DATASET} return Own(super().dataset(files, train), train)",
            "a resumed run loads a batch with another part '0'",
        ),
        (
            f"{DATASET} return [(x / len(files), y) for x, y in super().dataset(files, train)]",
            "when the dataset is also",
        ),
        (f"{DATASET} return super().dataset(files, train) * (1 + train)", r"Set tasks\.main\.dev"),
        (
            "def optimizer(self): return torch.optim.SGD(self.layers[0].parameters())",
            "none has 'layers.2.weight'",
        ),
        (
            "def __init__(self): super().__init__(); self.names = list(NAMES)\n"
            "    def predict(self, b): return {'y': [self.names] * len(b[0])}",
            r"predicts another 'y'.*it has another 'self\.names'",
        ),
        (
            "prepare = staticmethod(lambda files, previous: {'words': list(NAMES)})\n"
            "    def __init__(self, prepared): super().__init__()",
            "its prepare returns another 'words'",
        ),
        (
            f"{DATASET} rows = super().dataset(files, train); WORDS.setdefault('mean', rows[0][0]); "
            "return [(x - WORDS['mean'], y) for x, y in rows]",
            "with another part '0'",
        ),
        (
            "def after_step(self, step): WORDS[step] = 1; self.layers[0].bias.data.add_(len(WORDS))",
            r"a resumed run updates layers\.0\.bias otherwise",
        ),
        (
            "def __init__(self): super().__init__(); self.table = torch.nn.Embedding(9, 2, sparse=True)\n"
            "    def after_step(self, step): WORDS[step] = 1; self.table.weight.data[3] += len(WORDS)",
            r"a resumed run updates table\.weight otherwise",
        ),
        (
            "def __init__(self): super().__init__(); self.steps = __import__('itertools').count(1)\n"
            "    def step(self, b): return super().step([b[0] * next(self.steps), b[1]])",
            "a resumed run has another loss",
        ),
        (
            f"{DATASET} rows = super().dataset(files, train); train and np.random.shuffle(rows); return rows",
            "shuffled or drawn differently",
        ),
        (
            f"{DATASET} return super().dataset(sorted(files[0].parents[1].glob('*/*.npy')), train)",
            "for one file as for all",
        ),
        (
            "def optimizer(self): torch.optim.lr_scheduler.StepLR(o := torch.optim.SGD([*self.parameters()]), 1); "
            "return o",
            "a scheduler that nothing steps",
        ),
        (
            "def optimizer(self): o = torch.optim.SGD(self.parameters()); "
            "return o, torch.optim.lr_scheduler.StepLR(o, 1)\n"
            "    def rate(self, step, steps): return 1",
            "Keep one",
        ),
        (f"{DATASET} return Counted(super().dataset(files, train), train)", "changes the dataset's loads"),
        ("n = 0\n    def collate(self, items): self.n += 1; return stack(items)", r"collate sets self\.n"),
        (
            "def collate(self, items): WORDS[len(WORDS)] = 1; return [*stack(items), torch.tensor(len(WORDS))]",
            "loads a batch with another part '2'",
        ),
        (
            "def collate(self, items): x, y = stack(items); return [x, y, self.layers(x).detach()]",
            "after a step, the same items",
        ),
        (
            "def __init__(self): super().__init__(); self.mean = torch.nn.Parameter(torch.zeros(4), False)\n"
            "    def after_step(self, step): self.mean += 1\n"
            "    def collate(self, items): x, y = stack(items); return [x + self.mean, y]",
            "after a step, the same items",
        ),
    ],
)
def test_a_module(train, tmp_path, method, message):
    (tmp_path / "refused.py").write_text(HEAD + method)
    job = job_for(tmp_path, "refused:Net", write_points(tmp_path, ["a"], rows=50))
    with pytest.raises(shardfit.InputError, match=message):
        train(job)
    assert not log_entries(job["store"], "round")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tasks.main.target=y", "target does nothing"),
        ("tasks.main.options={url: 'https://me:hunter2@host'}", "may hold a credential"),
        ("tasks.more={type: regression, train: a.csv, target: y}", "a config of its own"),
        ("model.dropout=0.1", "dropout does nothing"),
        ("retrain.metric=wer", "Set training.directions"),
    ],
)
def test_a_setting(tmp_path, setting, message):
    with pytest.raises(shardfit.InputError, match=message) as refusal:
        shardfit.load_config(job_for(tmp_path, "own_modules:Points", "*.npy"), [setting])
    assert "hunter2" not in str(refusal.value)


def test_loaders_without_type_torch():
    with pytest.raises(shardfit.InputError, match="loaders is 2, but it does nothing"):
        shardfit.load_config(settings_for("a.csv"), ["compute.loaders=2"])


def test_a_file_that_changes_during_the_run_stops_it(train, tmp_path):
    touch = f"def after_step(self, step): step == 1 and open({str(tmp_path / 'far' / 'a.npy')!r}, 'ab').write(b' ')"
    (tmp_path / "touching.py").write_text(HEAD + touch)
    with pytest.raises(shardfit.InputError, match=r"a\.npy has changed"):
        train(job_for(tmp_path, "touching:Net", write_points(tmp_path, ["a"], rows=50)))


def test_a_vocabulary_from_the_one_file_and_a_file_that_cannot_be_read(train, tmp_path):
    (tmp_path / "text.txt").write_text("b c\n" * 2000 + "a\n")
    words = "w = files[0].read_text().split(); v = sorted(set(w))"
    (tmp_path / "words.py").write_text(
        f"{HEAD}{DATASET} {words}; return [(torch.ones(4) * (v.index(x) + 9 * len(v)), 0) for x in w]"
    )
    with pytest.raises(shardfit.InputError, match="change with the rest of that file"):
        train(job_for(tmp_path, "words:Net", tmp_path / "text.txt"))
    files = write_points(tmp_path, range(9))
    (tmp_path / "near" / "6.npy").write_bytes(b"")
    with pytest.raises(shardfit.InputError, match=r"failed on 'near/6\.npy', with"):
        train(job_for(tmp_path, "own_modules:Points", files))


@pytest.mark.parametrize(
    ("classes", "first"),
    [
        ("list({'near', 'far'})", "near"),
        ("list({'near', 'far'})", "far"),
        ("[each for each in {name for name in ('near', 'far')}]", "near"),
        ("[*frozenset(['near', 'far'])]", "near"),
        ("list(dict.fromkeys(['near', 'far', 'other']).keys() - {'other'})", "far"),
    ],
)
def test_a_set_of_two_classes_is_refused_in_either_order(train, tmp_path, classes, first):
    # This process cannot choose its hash seed, so it is told its order.
    source = f"CLASSES = sorted({classes}, key={first!r}.__ne__) if os.getpid() == {os.getpid()} else {classes}"
    method = "def predict(self, b): return {'y': [CLASSES[each] for each in self.layers(b[0]).argmax(1)]}"
    (tmp_path / "refused.py").write_text(f"import os\n{HEAD}{method}\n{source}")
    with pytest.raises(shardfit.InputError, match="predicts another 'y'"):
        train(job_for(tmp_path, "refused:Net", write_points(tmp_path, ["a"], rows=10)))


def test_sets_whose_order_is_steady_or_unused_are_accepted(train, tmp_path):
    method = "def step(self, b): return super().step([b[0][:, list({3, 1, 0, 2})] * sum(map(len, NAMES)), b[1]])"
    (tmp_path / "accepted.py").write_text(HEAD + method)
    job = job_for(tmp_path, "accepted:Net", write_points(tmp_path, ["a"], rows=10))
    assert train(job, "training.max_epochs=1").weights_sha256
