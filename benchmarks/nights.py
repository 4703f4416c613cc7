"""Replays ordinary and broken nights of retraining, and counts the false alarms and the bad promotions."""

import argparse
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

os.environ.update(DO_NOT_TRACK="1", PREFECT_LOGGING_LEVEL="CRITICAL")

import pandas as pd
from night_cases import TEAMS, Files, Team

import shardfit

# A promoted model is clearly worse if its error on clean later rows is this many times the champion's.
CLEARLY_WORSE = 1.1


def night(team: Team, folder: Path, files: Files, overrides: list[str]) -> tuple[str, str]:
    """Returns the decision, or "stopped", and why."""
    shutil.rmtree(folder / "data", ignore_errors=True)
    (folder / "data").mkdir(parents=True)
    for name, rows in files.items():
        if team.task["type"] == "tagging":
            (folder / "data" / f"{name}.conll").write_text(as_columns(rows))
        else:
            rows.to_csv(folder / "data" / f"{name}.csv", index=False)
    try:
        result = shardfit.retrain(config(team, folder), overrides)
    except shardfit.InputError as error:
        return "stopped", " ".join(str(error).replace(f"{folder}/data/", "").splitlines()[1:2] or [str(error)])
    return result.decision, result.reason


def config(team: Team, folder: Path) -> dict:
    task = team.task | {"train": str(folder / "data" / "*")}
    quick = {"compute": {"engine": "inline"}, "tracking": {"report": False}}
    return {"name": "nightly", "store": str(folder / "runs"), "tasks": {"task": task}, **quick}


def as_columns(rows: pd.DataFrame) -> str:
    sentences = (zip(*each, strict=True) for each in zip(rows.tokens, rows.labels, strict=True))
    return "".join("".join(f"{word}\t{label}\n" for word, label in each) + "\n" for each in sentences)


def later_error(team: Team, folder: Path) -> float:
    model = shardfit.load(config(team, folder))
    model.warn = lambda text: None
    metrics = model.evaluate(team.later)
    return metrics["rmse"] if "rmse" in metrics else 1 - metrics.get("auc", metrics["accuracy"])


def replay(name: str, team: Team, scratch: Path, overrides: list[str], counts: Counter[str]) -> None:
    def show(kind: str, title: str, decision: str, reason: str, ratio: float | None = None) -> None:
        counts.update([f"{kind} nights", f"{kind} nights {decision}"])
        counts["bad promotions"] += kind == "broken" and ratio is not None and ratio > CLEARLY_WORSE
        print(f"| {name} | {kind} | {title} | {decision} | {f'{ratio:.2f}' if ratio else ''} | {reason} |", flush=True)

    assert night(team, scratch / "first", team.files, overrides)[0] == "promoted"
    before = later_error(team, scratch / "first")
    for kind, nights in {"ordinary": team.ordinary, "broken": team.broken}.items():
        for title, files in nights.items():
            folder = Path(shutil.copytree(scratch / "first", scratch / "night"))
            decision, reason = night(team, folder, files(team.files, team.new), overrides)
            is_scored = (kind, decision) == ("broken", "promoted")
            show(kind, title, decision, reason, later_error(team, folder) / before if is_scored else None)
            shutil.rmtree(folder)
    for number, (title, files) in enumerate(team.sequel.items()):
        outcome = night(team, scratch / "sequel", files, overrides)
        if number:
            show("ordinary", title, *outcome)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tables/, adult/, banking77/ and ud_english_atis/")
    parser.add_argument("--teams", nargs="+", choices=TEAMS, default=list(TEAMS))
    parser.add_argument("--epochs", type=int, default=12, help="the only setting that is not a default")
    given = parser.parse_args()
    counts = Counter[str]()
    print("| data | kind | night | decision | later error, times the champion's | reason |\n" + "|---" * 6 + "|")
    for name in given.teams:
        with tempfile.TemporaryDirectory() as scratch:
            replay(name, TEAMS[name](given.data), Path(scratch), [f"training.max_epochs={given.epochs}"], counts)
    print(*(f"{what}: {count}" for what, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
