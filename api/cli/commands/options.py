"""Arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

ModelReference = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model folder, a config for its champion, or CONFIG@3 for a version.")
]
Input = Annotated[str, typer.Argument(metavar="INPUT", help="A file, URL or glob.")]
Task = Annotated[str | None, typer.Option(metavar="NAME", help="The task, if the model has several.")]
ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A config in YAML, JSON, TOML or clulab's HOCON.")]
TrustedFactory = Annotated[
    str | None,
    typer.Option(
        "--factory", "--module", metavar="MODULE:NAME", help="Allow importing this, for a model that it built."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print only one JSON object on standard output.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show Prefect's log instead of the progress bar.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in seed=1.")
]
Sql = Annotated[
    str | None, typer.Option(metavar="QUERY", help="Read the rows of this SELECT. INPUT is then the database's URL.")
]
Reading = Annotated[
    list[str] | None,
    typer.Option("--read", metavar="KEY=VALUE", help="Override a read setting, as in encoding=cp1252."),
]


class Pool(StrEnum):
    """The types of Prefect work pool that `init` writes deployments for."""

    PROCESS = "process"
    DOCKER = "docker"
    KUBERNETES = "kubernetes"
