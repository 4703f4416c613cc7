"""Input past a limit is refused by name, in a process whose memory and processor time are capped."""

import bz2
import io
import json
import re
import subprocess
import sys
import zipfile

import pytest
from samples import from_text, settings_for
from saved_forms import CELLS, workbook

from shardfit import InputError, load_config

# It reads each config's files to their end, and prints what came of it.
READER = """
import json, resource, sys
import psutil
from shardfit import InputError, load_config
from shardfit.data.datasets.task_files import find_task_files

resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (1 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for path in sys.argv[1:]:
    try:
        for file in find_task_files("main", load_config(path).tasks["main"]).splits["train"]:
            for _ in file.blocks():
                pass
        print(json.dumps("read"), flush=True)
    except InputError as error:
        print(json.dumps(str(error)), flush=True)
"""


def bomb(start, unit, mebibytes):
    """Streams that are joined end to end unpack as one."""
    return bz2.compress(start) + bz2.compress(unit * ((1 << 20) // len(unit))) * mebibytes


def swollen_workbook():
    packed = io.BytesIO(workbook(("A", CELLS)))
    with zipfile.ZipFile(packed, "a", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", b" " * (80 << 20))
    return packed.getvalue()


def ninefold(first, line, reference):
    """Each line refers to the one before it nine times."""
    return "\n".join([first, *(line.format(n=n, nine=reference.format(last=n - 1) * 9) for n in range(1, 12))])


def laughs():
    return "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 25))


DATA = {
    "wide.csv": (lambda: b"x," * 100_000 + b"label\n", "100,001 columns, and the limit is 100,000"),
    "wide.jsonl": (lambda: json.dumps(dict.fromkeys(range(100_001))).encode(), "the limit is 100,000"),
    "value.csv": (lambda: b"x,label\n" + b"a" * (17 << 20) + b",b\n", "line 2: .* limit of 16,777,216 characters"),
    "unclosed.csv": (lambda: b'x,label\n"' + b"words and more,b\n" * (1 << 21), "line 2: .* limit of 16,777,216"),
    "line.csv": (lambda: b"x,label\n" + b"a" * (65 << 20), "longer than the limit of 64 MiB"),
    "fields.csv": (lambda: b"x,label\n1,a\n" + b"1," * (30 << 20) + b"\n", "line 3 .* the limit is 100,000"),
    "deep.jsonl": (lambda: b'{"label": ' + b"[" * 100_000, "line 1 .* too many levels"),
    "array.json": (lambda: b"[" + b'{"label": 1},\n' * 3_000_000, "limit of 33,554,432 characters.* JSON Lines"),
    "bomb.csv.bz2": (lambda: bomb(b"x,label\n", b"1" * 61 + b",a\n", 50_000), "limit of 500 times its size"),
    "bomb.parquet.bz2": (lambda: bomb(b"PAR1", b"\0", 50_000), "limit of 500 times its size"),
    "bomb.xlsx": (swollen_workbook, "limit of 500 times its size"),
    "sentence.conll": (lambda: b"a\tO\n\n" + b"word\tO\n" * 3_000_000, "line 3: .* limit of 10,000 tokens"),
}
CONFIGS = {
    "large.yaml": ("# comment\n" * 200_000, "larger than the limit of 1 MiB"),
    "deep.yaml": ("a: " + "[" * 50_000, "deeper than the limit of 32 levels"),
    "deep.json": ('{"a": ' * 50_000, "deeper than the limit of 32 levels"),
    "deep.toml": ("a = " + "[" * 50_000, "deeper than the limit of 32 levels"),
    "deep.conf": ("a { " * 5_000, "deeper than the limit of 32 levels"),
    "loop.yaml": ("tasks: &loop {main: *loop}", "deeper than the limit of 32 levels"),
    "laughs.yaml": (laughs(), "limit of 100,000 values"),
    "merges.yaml": (ninefold("a0: &a0 {k: 1}", "a{n}: &a{n} {{<<: [{nine}]}}", "*a{last},"), "of 100,000 values"),
    "keys.yaml": (ninefold("? &a0 [1]\n: 0", "? &a{n} [{nine}]\n: 0", "*a{last},"), "limit of 100,000 values"),
    "text.yaml": (f"a: &a {'x' * 20_000}\nb: [{'*a,' * 1000}]", "limit of 16 MiB of text"),
    "lists.conf": (ninefold("a0 = [1]", "a{n} = [{nine}]", "${{a{last}}},"), "limit of 100,000 values"),
    "text.conf": (ninefold("a0 = x", "a{n} = {nine}", "${{a{last}}}"), "limit of 16 MiB of text"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (content, _) in DATA.items():
        (folder / name).write_bytes(content())
        task = {"type": "tagging", "target": None} if name.endswith(".conll") else {}
        (folder / f"{name}.json").write_text(json.dumps(settings_for(name, **task) | {"model": {}}))
    for name, (content, _) in CONFIGS.items():
        (folder / name).write_text(content)
    configs = [*(f"{name}.json" for name in DATA), *CONFIGS]
    run = subprocess.run([sys.executable, "-c", READER, *configs], cwd=folder, capture_output=True, check=False)
    for name in DATA:
        (folder / name).unlink()
    said = [*map(json.loads, run.stdout.splitlines()), *[run.stderr.decode()[-500:]] * len(configs)]
    return dict(zip([*DATA, *CONFIGS], said, strict=False))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's memory this way")
@pytest.mark.parametrize("name", [*DATA, *CONFIGS])
def test_past_a_limit_the_refusal_is_clear(outcomes, name):
    assert re.search(f"{name}.*{(DATA | CONFIGS)[name][1]}", outcomes[name]), outcomes[name][:500]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.yaml", "a: [" + "1," * 400_000), ("b.yaml", "a:\n" + "- 1\n" * 200_000), ("a.conf", "a = [" + "1," * 400_000)],
    ids=["commas", "lines", "hocon"],
)
def test_too_many_values_are_refused_before_they_are_parsed(tmp_path, monkeypatch, name, content):
    monkeypatch.delattr("ruamel.yaml.YAML.compose")
    monkeypatch.delattr("shardfit.configs.formats.hocon.import_extra")
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="limit of 100,000 values"):
        load_config(tmp_path / name)


def test_commas_in_quotes_and_comments_are_no_values(tmp_path):
    commas = "1," * 110_000
    (tmp_path / "a.toml").write_text(
        f'# {commas}\nname = "a"\n[tasks.y]\ntype = "regression"\ntrain = "a.csv"\ntarget = "{commas}"\n'
    )
    assert load_config(tmp_path / "a.toml").tasks["y"].target == commas


def test_too_many_classes(tmp_path):
    rows = "".join(f"{number},class {number}\n" for number in range(10_001))
    with pytest.raises(InputError, match="10,000"):
        from_text(tmp_path, "x,label\n" + rows * 3, dev_fraction=0)
