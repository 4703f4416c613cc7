"""Peak memory at a million rows of a query against a hundred thousand. The target is a ratio under 1.33."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))

from databases import Database, running_postgres, sqlite_at

FILL = """CREATE TABLE {table} AS
WITH RECURSIVE s(n) AS (SELECT CAST(1 AS bigint) UNION ALL SELECT n + 1 FROM s WHERE n < {rows})
SELECT n AS id, {day} AS day, CAST(n * 7919 % 10007 / 100.0 AS numeric(9, 2)) AS price, n * 31 % 97 AS stock,
CAST(n * 104729 % 1000003 AS double precision) / 1000 AS weight, 'shop ' || (n % 40) AS shop,
CASE WHEN n % 5 > 0 THEN n % 13 END AS visits, CASE WHEN n * 31 % 97 > 40 THEN 'yes' ELSE 'no' END AS sold FROM s"""
DAYS = {
    "PostgreSQL": "timestamptz '2024-01-01 00:00Z' + n * interval '1 minute'",
    "SQLite": "datetime('2024-01-01', n || ' minutes')",
}
# It imports far less than a flow, which would hide growth behind its own size.
EXPORT = """import sys
from shardfit.configs.sql.query import Query
from shardfit.data.sql.exports import exported
with exported({"rows": Query(sql=sys.argv[1], url=sys.argv[2])}, {"rows": None}) as exports:
    assert exports["rows"].rows == int(sys.argv[3])"""


def peak_megabytes(*arguments: str) -> float:
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(name: str, database: Database, rows: int, folder: Path, *, trains: bool) -> dict[str, float]:
    database.execute(FILL.format(table=f"rows_{rows}", rows=rows, day=DAYS[name]))
    query = database.query(f"SELECT * FROM rows_{rows}")
    peaks = {"reading and sorting": peak_megabytes("-c", EXPORT, query["sql"], query["url"], str(rows))}
    if trains:
        config = {
            "name": f"rows-{rows}",
            "tasks": {"sold": {"type": "classification", "train": query, "target": "sold"}},
            "model": {"hidden": [32]},
            "training": {"max_epochs": 1},
            "compute": {"engine": "inline", "device": "cpu"},
        }
        (path := folder / "config.json").write_text(json.dumps(config))
        peaks["`shardfit train`, in one process"] = peak_megabytes("-m", "shardfit", "train", str(path), "--json")
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the larger size; the other is a tenth of it")
    sizes = [(rows := parser.parse_args().rows) // 10, rows]
    print(f"| database | work | {sizes[0]:,} rows | {sizes[1]:,} rows | ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, running_postgres() as server:
        os.environ["PGPASSWORD"] = server.password
        folder = Path(scratch)
        for name, database in {"PostgreSQL": server.new_database(), "SQLite": sqlite_at(folder / "rows.db")}.items():
            few, many = (measure(name, database, size, folder, trains=name == "PostgreSQL") for size in sizes)
            for work in few:
                figures = f"{few[work]:,.0f} MB | {many[work]:,.0f} MB | {many[work] / few[work]:.2f}"
                print(f"| {name} | {work} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
