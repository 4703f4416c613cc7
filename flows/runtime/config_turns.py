"""Keeping two config files with one name and store from taking the champion from each other night after night.

A second file may be a successor, as a tuned config is, so it gets its turn. If it runs twice in a row, the model is
its own. If the first runs in between, both are in use, and the second is refused from then on.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic import TypeAdapter

from shardfit.configs.loading import ConfigSource, load_config
from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError, InputError
from shardfit.core.locations import anchored, redacted_within
from shardfit.core.records import Record
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.fs.store import Store

_TURNS = "configs.json"


class ConfigFile(Record):
    """A config file that has retrained the model. `overrides` are those that chose its name or its store."""

    path: str
    overrides: tuple[str, ...] = ()


class Turns(Record):
    """Which config files have retrained a model.

    The model belongs to the `owner`. `guest` is the last to have run, unless that is the owner. The `overtaken` were
    guests before another ran.
    """

    owner: ConfigFile
    guest: ConfigFile | None = None
    overtaken: tuple[ConfigFile, ...] = ()


@contextmanager
def taking_turn(source: ConfigSource, overrides: Sequence[str], config: Config) -> Iterator[None]:
    """Record which config file retrains this model, once the block has ended well.

    Two files with one name and store would take the champion from each other, so one that alternates with the model's
    own file is refused. A config that is no file is not recorded.
    """
    if isinstance(source, Config | Mapping):
        yield
        return
    home = Store(config.store) / config.name
    name_and_store = [each for each in overrides if each.partition("=")[0].strip() in ("name", "store")]
    this = ConfigFile(path=anchored(source, Path()), overrides=redacted_within(name_and_store))
    before = _read_turns(home)
    after = _next_turns(before, this, home)
    yield
    if after != before:
        home.write(_TURNS, pack_record(after))


def _read_turns(home: Store) -> Turns | None:
    """Read the record of which config files have retrained the model, or return None if it is missing or damaged."""
    if not home.exists(_TURNS):
        return None
    try:
        return read_record(home, _TURNS, TypeAdapter(Turns))
    except DamageError as damage:
        announce(Notice(f"{damage.finding} It is written anew."))
        return None


def _next_turns(turns: Turns | None, this: ConfigFile, home: Store) -> Turns:
    """Work out which config file owns the model once `this` one has retrained it.

    A second file is a guest, and becomes the owner by running twice in a row. If another file ran in between, the guest
    is overtaken: both are in use, so it is refused when it runs again. A rival is another file that still names this
    model.
    """
    if turns is None or (turns.guest and turns.guest.path == this.path):
        return Turns(owner=this)
    is_owner = turns.owner.path == this.path
    if not is_owner and not _is_rival(turns.owner, this, home):
        # The project was moved, renamed or copied with its store.
        return Turns(owner=this)
    if this.path in [each.path for each in turns.overtaken]:
        raise InputError(
            f"{this.path} and {turns.owner.path} both retrain {home}, and would keep taking the champion from each "
            f"other. Give this one its own name. If it replaces the other, delete {home / _TURNS}."
        )
    last = turns.guest or turns.owner
    if _is_rival(last, this, home):
        announce(
            Notice(
                f"{home} was last retrained by {last.path}, which has the same name and store as this config, and so "
                "the same champion. If both stay in use, give one of them its own name."
            )
        )
    others = [*turns.overtaken, turns.guest] if turns.guest else turns.overtaken
    overtaken = tuple(each for each in others if _is_rival(each, this, home))
    if is_owner:
        return Turns(owner=this, overtaken=overtaken)
    return Turns(owner=turns.owner, guest=this, overtaken=overtaken)


def _is_rival(other: ConfigFile, this: ConfigFile, home: Store) -> bool:
    """Tell whether `other` is a different config file from `this`, and still names the model in the folder `home`."""
    if os.path.realpath(other.path) == os.path.realpath(this.path):
        return False
    try:
        config = load_config(other.path, other.overrides)
    except InputError:
        # A file that is gone or cannot be read retrains nothing.
        return False
    return _place_of(Store(config.store) / config.name) == _place_of(home)


def _place_of(home: Store) -> str:
    """Return a folder's location in a form that is the same for every path to it."""
    return str(home.local_path.resolve() if home.local_path else home)
