"""Writing figures into docs/speed.md, between the two comments that bear a section's name."""

import math
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median

import psutil

PAGE = Path(__file__).parents[2] / "docs" / "speed.md"


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def middle(values: Sequence[float], style: str) -> str:
    return format(median(values), style) if math.isfinite(median(values)) else "not reached"


def spread(values: Sequence[float], style: str) -> str:
    return middle(values, style) + f" ({min(values):{style}}-{max(values):{style}})" * (len(values) > 1)


def goals(*rows: tuple[str, float, str, float]) -> str:
    """Each row is a measure, its figure, `at least` or `at most`, and the goal."""
    return table(
        ["measure", "goal", "measured", "holds"],
        [
            (name, f"{side} {goal:g}", f"{found:.3g}", "yes" if _keeps(found, side, goal) else "**no**")
            for name, found, side, goal in rows
        ],
    )


def processor() -> dict[str, str]:
    return dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))


def write_section(name: str, parts: Sequence[str], repeats: int, page: Path) -> None:
    hardware = (
        f"Runs of each: {repeats}. Machine: {psutil.cpu_count()} cores, {processor().get('model name', 'unnamed')}, "
        f"PyTorch {version('torch')}, Prefect {version('prefect')}."
    )
    before, _, after = re.split(rf"<!-- /?{name} -->", page.read_text())
    page.write_text("\n\n".join([f"{before}<!-- {name} -->", *parts, hardware, f"<!-- /{name} -->{after}"]))


def _keeps(found: float, side: str, goal: float) -> bool:
    return found >= goal if side == "at least" else found <= goal
