"""Tiny forms of the module examples, through a kill, another number of workers and two nights."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from servers import has_ended

import shardfit

EXAMPLES = Path(__file__).parents[2] / "configs" / "examples"
DYING = """
import contextlib, os, pathlib, signal
from {0} import {1}
class Dying({1}):
    def after_step(self, step):
        bait = pathlib.Path(__file__).with_name("bait")
        with contextlib.suppress(FileNotFoundError):
            if step == 3:
                bait.rename(bait.with_name(f"killed-{{os.getpid()}}"))
                os.kill(os.getpid(), signal.SIGKILL)
"""
TINY = {
    "gpt": (
        "Gpt",
        "stories.txt",
        [
            "tasks.next.options={layers: 1, width: 16, context: 16}",
            "training.optimizer.lr=0.02",
            "parallel.sync=average",
        ],
    ),
    "signs": (
        "Signs",
        None,
        ["training={max_epochs: 2, batch_size: 2, optimizer: {lr: 0.005}}", "retrain.metric=loss"],
    ),
    "lora": (
        "Lora",
        "stories.txt",
        ["tasks.next.options.base=BASE", "training.optimizer.lr=0.05", "parallel.sync=allreduce"],
    ),
    "towers": ("TwoTowers", "views.csv", ["training.max_epochs=3", "parallel.sync=average"]),
    "demand": ("Demand", "demand.csv", ["training.max_epochs=3"]),
    "intents": ("Intents", "requests.csv", ["tasks.intent.options={base: BASE, lr: 0.01}", "training.max_epochs=5"]),
}


def write_base(folder):
    folder.mkdir()
    words = sorted(set((EXAMPLES / "stories.txt").read_text().lower().replace(".", " .").split()))
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 64, "initializer_range": 0.2}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(words) + 5, **sizes)).save_pretrained(folder)


# One module of plain PyTorch and one of Transformers stand for the rest in the suite.
QUICK = ("towers", "intents")


@pytest.mark.parametrize(
    "name", [each if each in QUICK else pytest.param(each, marks=pytest.mark.thorough) for each in TINY]
)
def test_an_example(request, prefect_url, workers, tmp_path, name):
    (maker, file, settings), folder = TINY[name], shutil.copytree(EXAMPLES, tmp_path / "examples")
    (folder / f"dying_{name}.py").write_text(DYING.format(name, maker))
    if name == "lora":
        write_base(folder / "base")
    if name == "intents":
        shutil.copytree(request.getfixturevalue("encoder"), folder / "base")
    config = folder / f"{name}.yaml"
    (task,) = shardfit.load_config(config).tasks
    settings = ["training.max_epochs=1", *(each.replace("BASE", str(folder / "base")) for each in settings)]
    settings += [f"tasks.{task}.module=dying_{name}:Dying", "tracking={report: false, artifacts: false}"]
    if file:
        lines = (folder / file).read_text().splitlines(keepends=True)
        (folder / file).write_text("".join(lines[: len(lines) * 3 // 4]))
    for photo in folder.glob("photos/*/*-2[5-9].png"):
        photo.unlink()
    inline = f"compute={{engine: inline, device: {workers.device}}}"
    alone = shardfit.retrain(config, [*settings, inline, "store=alone"])
    (folder / "bait").touch()
    first = shardfit.retrain(config, [*settings, workers.setting()])
    (killed,) = folder.glob("killed-*")
    assert has_ended(int(killed.name.partition("-")[2]))
    assert (first.decision, first.weights_sha256) == ("promoted", alone.weights_sha256), alone.reason
    shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True)
    second = shardfit.retrain(config, [*settings, inline, "tracking.report=true"])
    assert second.champion_on_new_rows[task]["rows"] > 10 and "the champion's" in second.reason
    assert "untrained weights" in Path(second.challenger.report).read_text()
    assert len(shardfit.load(config, overrides=settings).predict(folder / (file or "photos/bar"))) >= 30
