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
    if len(values) == 1:
        return middle(values, style)
    return f"{middle(values, style)} ({min(values):{style}}-{max(values):{style}})"


def processor() -> dict[str, str]:
    return dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))


def write_section(name: str, parts: Sequence[str], page: Path) -> None:
    """Replace a section's figures, and the page's one line on the machine."""
    machine = (
        f"`make bench` last ran on {psutil.cpu_count()} cores ({processor().get('model name', 'unnamed')}), "
        f"with PyTorch {version('torch')} and Prefect {version('prefect')}."
    )
    text = page.read_text()
    if f"<!-- {name} -->" not in text:
        print(f"{page} has no place for it.")
        return
    text = _with_section(text, name, parts)
    page.write_text(_with_section(text, "machine", [machine]))


def _with_section(text: str, name: str, parts: Sequence[str]) -> str:
    before, _, after = re.split(rf"<!-- /?{name} -->", text)
    return "\n\n".join([f"{before}<!-- {name} -->", *parts, f"<!-- /{name} -->{after}"])
