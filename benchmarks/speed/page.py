"""Writing figures into docs/benchmarks.md, between the two comments that bear a section's name."""

import math
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median

import psutil

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def middle(values: Sequence[float], style: str) -> str:
    return format(median(values), style) if math.isfinite(median(values)) else "not reached"


def spread(values: Sequence[float], style: str) -> str:
    return middle(values, style) + f" ({min(values):{style}}-{max(values):{style}})" * (len(values) > 1)


def processor() -> dict[str, str]:
    return dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))


def write_section(name: str, parts: Sequence[str], repeats: int, page: Path) -> None:
    hardware = (
        f"Runs of each: {repeats}. Machine: {psutil.cpu_count()} cores, {processor().get('model name', 'unnamed')}, "
        f"PyTorch {version('torch')}, Prefect {version('prefect')}."
    )
    if f"<!-- {name} -->" not in page.read_text():
        print(f"{page} has no place for it.")
        return
    before, _, after = re.split(rf"<!-- /?{name} -->", page.read_text())
    page.write_text("\n\n".join([f"{before}<!-- {name} -->", *parts, hardware, f"<!-- /{name} -->{after}"]))
