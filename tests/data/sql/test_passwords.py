"""No part of a password reaches a message, a stored config or a name lookup, whatever signs it holds."""

import random
import socket
import string

import pytest
from databases import USER, Database
from samples import settings_for

from shardfit import InputError, load_config
from shardfit.configs.sql.query import Query, input_of
from shardfit.core.locations import redacted, redacted_within
from shardfit.data.sql.connections import without_password
from shardfit.data.sql.fetching import try_out

FORMS = (
    "postgresql://me:{password}@127.0.0.1:{port}/shop",
    "postgresql://me:{password}@127.0.0.1:{port}/shop?sslmode=disable",
    "postgresql://127.0.0.1:{port}/shop?user=me&password={password}",
    "postgresql://me@127.0.0.1:{port}/shop?sslpassword={password}&sslmode=disable",
    "mysql://me:{password}@127.0.0.1:{port}/shop",
)
# Those that mean something in a URL or a quotation come up more often.
SIGNS = string.punctuation + "@?=&/:'\"#" * 4
# Each word of a password has these letters, and no message does.
MARK = "zq"


def passwords(count, signs=SIGNS):
    draw = random.Random(0)
    for _ in range(count):
        words = ["".join(draw.choices(signs, k=draw.randint(0, 2))) + f"{MARK}{at}" for at in range(4)]
        yield "".join(words) + draw.choice(signs)


def refusal(function, *arguments):
    with pytest.raises(InputError) as caught:
        function(*arguments)
    return str(caught.value)


@pytest.mark.parametrize("form", FORMS)
def test_a_failed_connection_shows_and_looks_up_no_part_of_it(form, monkeypatch):
    hosts = set()

    def look_up(host, *_, **__):
        hosts.add(host)
        raise socket.gaierror("Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for password in passwords(100):
            query = Query(sql="SELECT 1", url=form.format(password=password, port=closed.getsockname()[1]))
            message = refusal(try_out, {"train": query})
            assert MARK not in message.lower(), password
            if "cannot connect" in message:
                assert MARK not in without_password(query, "train"), password
    assert hosts <= {"127.0.0.1"}


@pytest.mark.parametrize("form", FORMS)
def test_settings_and_their_errors_show_no_part_of_it(form):
    for password in passwords(100, SIGNS + "    "):
        url = form.format(password=password, port=5432)
        shown = [
            redacted_within({"url": url, "overrides": [f"tasks.main.train.url={url}"]}),
            redacted(f"Cannot open {url} today", url),
            refusal(input_of, url, None),
            refusal(load_config, settings_for(url)),
        ]
        if " " not in url:
            shown += [redacted(f"It failed on {url}."), redacted(repr(OSError(url)))]
        assert MARK not in str(shown), password


@pytest.mark.parametrize("password", ["Se'cr@et", 'a/b:c?d#e"@'])
def test_a_password_with_any_sign_connects(postgres, password, monkeypatch):
    user = f"reader_{postgres.url.rpartition('/')[2]}"
    postgres.execute(f"CREATE USER {user} PASSWORD $${password}$$")
    monkeypatch.delenv("PGPASSWORD")
    as_option = postgres.url.replace(f"{USER}@", "") + f"?user={user}&password={password}"
    for url in (postgres.url.replace(USER, f"{user}:{password}"), as_option):
        try_out({"train": Query(**Database(url).query("SELECT 1"))})
