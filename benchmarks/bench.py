"""Measures the sections of docs/benchmarks.md, and writes their figures into it. Needs Linux and iproute2."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from fashion import DATA_HELP, workload
from peers.isolation import require_loopback_alone
from speed.options import NotMeasurable, Options
from speed.page import PAGE, write_section
from speed.tables import WRITERS

SECTIONS = {
    "peers_side_by_side": ["reference", "modes", "h2o"],
    "other_conditions": ["text", "slow_link", "bf16"],
    "gpt": ["gpt", "gpt_slow_link"],
    "large.sparse": ["sparse", "sparse_step"],
    "large.encoder": ["minilm"],
    "large.gloo": ["gloo"],
    "large.streaming": ["streaming"],
    "growth": ["rows", "replicas"],
    "small_table": ["small_table"],
}
_APART = "SHARDFIT_BENCH_IS_APART"


def main() -> None:
    modules = {section: module for module, sections in SECTIONS.items() for section in sections}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=modules, default=list(modules))
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help=DATA_HELP)
    parser.add_argument("--data", type=Path, help="a folder with ud_english_atis/, shakespeare/ and tables/")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the smaller of two tables")
    parser.add_argument("--files", nargs="+", choices=WRITERS, default=["table.parquet"], help="for the section rows")
    parser.add_argument("--page", type=Path, default=PAGE)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="below 1, a quick trial of the large modules' sections"
    )
    given = parser.parse_args()
    if not given.fashion.is_dir():
        parser.error(f"{given.fashion} is no folder. Install Debian's dataset-fashion-mnist, or give --fashion.")
    _enter_own_network()
    with tempfile.TemporaryDirectory() as home, workload(given.fashion) as folder:
        _keep_to_ourselves(home)
        data = given.data and given.data.absolute()
        options = Options(folder, data, given.repeats, given.epochs, given.rows, given.files, given.page, given.scale)
        for section in given.sections:
            print(f"\n# {section}", flush=True)
            try:
                parts = getattr(import_module(f"speed.{modules[section]}"), section)(options)
            except NotMeasurable as lack:
                print(f"It is left as it was: {lack}.")
                continue
            print(*parts, sep="\n\n", flush=True)
            if given.scale == 1:
                write_section(section, parts, given.page)


def _enter_own_network() -> None:
    """Start again in a network namespace with nothing but loopback."""
    if _APART not in os.environ:
        apart = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
        os.execvpe(apart[0], [*apart, sys.executable, *sys.argv], os.environ | {_APART: "1"})
    require_loopback_alone()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def _keep_to_ourselves(home: str) -> None:
    """Prefect reads these on import, which is why the sections are imported late."""
    for name in [name for name in os.environ if name.upper().startswith(("PREFECT_", "AWS_", "HTTP_P", "HTTPS_P"))]:
        del os.environ[name]
    os.environ.update(
        DO_NOT_TRACK="1",
        PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL",
        PREFECT_HOME=home,
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        AWS_EC2_METADATA_DISABLED="true",
    )


if __name__ == "__main__":
    main()
