import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from corpus import text_job
from endpoints import ask, endpoint, gauges
from own_modules import Points, job_for, write_points
from samples import prepared, settings_for, shapes, write

import shardfit
from shardfit.flows.runtime.references import reaching
from shardfit.serving.endpoint.app import LARGEST_BODY, MOST_ROWS
from shardfit.serving.endpoint.columns import InputColumns
from shardfit.serving.endpoint.served import PredictBody, Served

ODD = 'wet "days" \\ {%}'
INPUTS = ["width", "mass", "colour", "day", "shop", "open", ODD]
FACTORY = """
import torch

class Touchy(torch.nn.Linear):
    def forward(self, inputs):
        if (inputs[:, 0] < -3).any():
            raise ValueError(f"secret {inputs}")
        return torch.where(inputs[:, :1] > 3, torch.nan, super().forward(inputs))

def build(inputs, outputs):
    return Touchy(inputs, outputs)
"""


def table(rows, seed=0):
    frame, random = shapes(rows, seed), np.random.default_rng(seed)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 300, rows), "D")
    return frame.assign(
        day=days.strftime("%d/%m/%Y"),
        shop=random.integers(1, 5, rows),
        open=random.random(rows) < 0.5,
        grade=(frame.width > 0) * 10 + (frame.mass > 1),
        tags=np.where(frame.width > 0, "wide;", "") + np.where(frame.mass > 1, "heavy;", "light;") + frame.colour,
        **{ODD: random.normal(50, 5, rows).round(2)},
    )


def rows_of(count, seed=1):
    return table(count, seed)[INPUTS].to_dict("records")


@pytest.fixture(scope="module")
def folder(train, tmp_path_factory):
    path = write(table(300), tmp_path_factory.mktemp("tables") / "train.csv")
    kinds = {
        "grade": {"type": "classification"},
        "price": {"type": "regression", "quantiles": [0.2, 0.8]},
        "tags": {"type": "multilabel"},
    }
    shared = {"train": str(path), "categorical": ["shop"]}
    tasks = {
        name: own | shared | {"target": name, "ignore": ["label", *sorted(kinds.keys() - {name})]}
        for name, own in kinds.items()
    }
    return train(settings_for(str(path)) | {"tasks": tasks, "model": {}}, "training.max_epochs=1").model


@pytest.fixture(scope="module")
def client(folder):
    with endpoint(folder, task="grade") as client:
        yield client


def from_a_frame(model, rows, task=None):
    added = shardfit.load(model).predict(pd.DataFrame(rows), task).iloc[:, len(rows[0]) :]
    return json.loads(json.dumps(added.to_dict("records"), default=np.ndarray.tolist))


def served(model, factory=None):
    with reaching(model, factory=factory) as reference:
        return Served(reference.address, None)


@pytest.mark.parametrize("task", ["grade", "price", "tags"])
def test_answers_equal_predict(folder, client, task):
    rows = rows_of(40)
    rows[3] |= {"mass": None, "colour": "new", "day": None}
    answer = ask(client, [row | {"id": [1]} for row in rows], task=task).json()
    assert answer == {"version": None, "predictions": from_a_frame(folder, rows, task)}
    assert type(answer["predictions"][0]["prediction"]) is {"grade": int, "price": float, "tags": str}[task]


def test_text_and_tokens_equal_predict_whatever_is_in_the_batch(train, tmp_path):
    model = train(text_job(tmp_path, "intent", "entities", "relations", count=60)).model
    short, long = ["book", "a", "seat"], ["cancel", "the", "flight", "from", "Oslo", "to", "Rome"]
    requests = {
        "intent": [{"message": " ".join(short)}, {"message": " ".join(long)}],
        "entities": [{"tokens": short}, {"tokens": " ".join(long)}],
        "relations": [{"tokens": short, "heads": [-1, 2, 0]}, {"tokens": long, "heads": [-1] + [0] * 6}],
    }
    for task, rows in requests.items():
        answers = served(model).answer([PredictBody([row], task, 1) for row in rows])
        assert [each.content["predictions"] for each in answers] == [from_a_frame(model, [row], task) for row in rows]
    with endpoint(model) as client:
        assert "'entities', 'intent', 'relations'" in ask(client, []).json()["detail"]
        examples = client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]["content"]
        for example in examples["application/json"]["examples"].values():
            assert client.post("/predict", json=example["value"] | {"rows": example["value"]["rows"] * 12}).is_success
        assert gauges(client, "shardfit_input_drift", "task").keys() == requests.keys()
        good = requests["relations"][0]
        for column, value in [
            ("tokens", [1]),
            ("tokens", None),
            ("heads", [0]),
            ("heads", [0, 9, 0]),
            ("heads", "a b c"),
            ("heads", [0, 10**30, 0]),
        ]:
            refusal = ask(client, [good, good | {column: value}], task="relations")
            assert (refusal.status_code, refusal.json()["row"], refusal.json()["column"]) == (422, 1, column), value


@pytest.mark.parametrize("task", ["grade", "price", "tags"])
def test_a_request_gets_the_same_in_any_batch(folder, task):
    rows = rows_of(90)
    changes = [{"mass": "1,5"}, {"mass": "2,25"}, {"mass": "1.234"}, {"mass": "heavy"}, {"shop": "2"}, {"shop": 2.0}]
    changes += [{"day": "01/02/2024"}, {"day": "01/30/2024"}, {"day": "02/28/2024"}, {"colour": True}, {"open": "no"}]
    for at, change in enumerate(changes):
        rows[4 * at + 1] |= change
    queries = [PredictBody(rows[at : at + 2], task, 1) for at in range(0, len(rows), 2)]
    model = served(folder)
    together = model.answer(queries)
    assert together == [model.answer([each])[0] for each in queries]
    assert (together[6].status, together[6].content["row"], together[6].content["column"]) == (422, 1, "mass")
    assert sum(each.status == 200 for each in together) > 40


def test_many_clients_get_their_own_answers_in_batches(folder):
    rows = rows_of(200)
    with endpoint(folder, task="price") as client, ThreadPoolExecutor(16) as clients:
        answers = list(clients.map(lambda row: ask(client, [row]).json()["predictions"][0], rows))
        assert gauges(client, "shardfit_batch_requests_count", None)[None] < len(rows)
        assert gauges(client, "shardfit_request_seconds_count", "status") == {"200": len(rows)}
    assert answers == from_a_frame(folder, rows, "price")


@pytest.mark.parametrize(
    ("column", "value"),
    [("mass", "heavy"), ("mass", [1]), ("mass", True), ("colour", {"a": 1}), ("day", "soon"), ("open", "maybe")],
)
def test_a_bad_value_gets_its_row_and_column(client, column, value):
    rows = rows_of(3)
    rows[2][column] = value
    refusal = ask(client, rows)
    assert (refusal.status_code, refusal.json()["row"], refusal.json()["column"]) == (422, 2, column)
    assert column in refusal.json()["detail"]


def test_a_column_that_held_arrays_takes_them(train, tmp_path):
    frame = shapes(200).assign(sizes=[["S"], ["S", "M"]] * 100)[["width", "sizes", "label"]]
    frame.to_json(path := tmp_path / "train.jsonl", orient="records", lines=True)
    model = train(settings_for(str(path)), "training.max_epochs=1").model
    rows = frame[:2].to_dict("records")
    (answer,) = served(model).answer([PredictBody(rows, None, 1)])
    assert answer.status == 200, answer
    chances = [[each[key] for key in each if key.startswith("probability")] for each in answer.content["predictions"]]
    assert np.allclose(chances, next(shardfit.load(model).predict_files(path)).to_pandas().filter(like="probab")[:2])


def test_every_row_needs_every_column_in_any_letter_case(client):
    good, other = rows_of(2)
    colour = other.pop("colour")
    refusal = ask(client, [good, other | {"color": colour}]).json()
    assert (refusal["row"], refusal["column"]) == (1, "colour") and "misspelt as 'color'" in refusal["detail"]
    assert ask(client, [good, other]).status_code == 422
    assert ask(client, [other | {"Colour ": colour}]).json() == ask(client, [other | {"colour": colour}]).json()


def test_odd_bodies(client):
    assert ask(client, []).json() == {"version": None, "predictions": []}
    assert ask(client, [*rows_of(1), 7]).json()["row"] == 1
    bodies = [b"", b"{", b"[]", b'{"rows": {}}', b'{"row": []}', b'{"rows": [], "task": []}', b"[" * 99_999, b"\xff"]
    bodies += [b'{"rows": [], "task": "none"}', json.dumps({"rows": [rows_of(1)[0] | {"colour": "\ud800"}]})]
    assert {client.post("/predict", content=body).status_code for body in bodies} == {422}
    # As pandas and Python write a gap, and as curl sends a body.
    gap = client.post("/predict", content=json.dumps({"rows": [rows_of(1)[0] | {"mass": float("nan")}]}))
    assert gap.json() == ask(client, [rows_of(1)[0] | {"mass": None}]).json()


def test_a_large_request_is_refused_however_it_comes(client):
    fitting = b'{"rows": []}'.ljust(LARGEST_BODY)
    assert client.post("/predict", content=fitting).status_code == 200
    for content in (fitting + b" ", iter([fitting, b" "]), json.dumps({"rows": [{}] * (MOST_ROWS + 1)})):
        refusal = client.post("/predict", content=content)
        assert refusal.status_code == 413 and "8 MiB and 20,000 rows" in refusal.json()["detail"]


def test_drift_names_the_column_that_changed(folder):
    with endpoint(folder, task="grade") as client:
        ask(client, rows_of(400))
        assert max(gauges(client, "shardfit_input_drift", "column").values()) < 0.1
        assert gauges(client, "shardfit_input_broken", "column") == dict.fromkeys(INPUTS, 0)
        ask(client, [row | {ODD: row[ODD] * 1000} for row in rows_of(2000)])
        drift = gauges(client, "shardfit_input_drift", "column")
        assert drift.pop(ODD) > 0.9 and max(drift.values()) < 0.1
        assert gauges(client, "shardfit_input_broken", "column") == dict.fromkeys(INPUTS, 0) | {ODD: 1}


def test_a_network_that_fails_on_one_row_fails_one_request_and_logs_no_value(train, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "touchy.py").write_text(FACTORY)
    frame = shapes(200).assign(width=np.linspace(-1, 1, 200))[["width", "label"]]
    job = settings_for(str(write(frame, tmp_path / "train.csv"))) | {"model": {"factory": "touchy:build"}}
    model = train(job, "training.max_epochs=1").model
    with pytest.raises(shardfit.InputError, match="--factory touchy:build"):
        served(model)
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "shardfit"):
        answers = served(model, "touchy:build").answer(
            [PredictBody([{"width": each}], None, 1) for each in (0, 9, -9, 1)]
        )
    assert [each.status for each in answers] == [200, 500, 500, 200]
    assert "not finite" in answers[1].content["detail"]
    assert "ValueError" in caplog.text and "tensor(" not in caplog.text + str(answers)


def test_a_module_without_item_is_refused_with_the_reason(train, tmp_path):
    write_points(tmp_path / "points", range(20))
    model = train(job_for(tmp_path, "own_modules:Points", tmp_path / "points/*/*"), "training.max_epochs=1").model
    with pytest.raises(shardfit.InputError, match=r"no method item\(self, row\)"), endpoint(model, factory=Points):
        pass


def test_the_docs_page_links_only_to_the_endpoint(client):
    links = re.findall(r'(?:src|href)="([^"]+)"', client.get("/docs").text)
    assert links and all(link.startswith("/") and not link.startswith("//") for link in links)
    assert all(client.get(link).is_success for link in links)


@pytest.mark.thorough
def test_the_docs_page_works_with_no_other_host(client, browser):
    page, asked = browser.new_page(), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(str(client.base_url))
    page.get_by_text("/predict").first.click()
    page.get_by_role("button", name="Try it out").click()
    assert json.loads(page.locator("textarea").input_value())["rows"][0].keys() == set(INPUTS)
    with page.expect_response("**/predict") as answer:
        page.get_by_role("button", name="Execute").click()
    assert answer.value.status == 200
    assert [url for url in asked if not url.startswith((str(client.base_url), "data:"))] == []


def test_web_pages_cannot_call_it(client):
    for host in ("localhost:1", "127.0.0.1", "[::1]:80"):
        assert client.get("/metrics", headers={"host": host}).status_code == 200
    for host in ("rebound.test", "localhost.rebound.test:80", "127.0.0.1.rebound.test"):
        assert client.post("/predict", json={"rows": []}, headers={"host": host}).status_code == 403
        assert client.get("/openapi.json", headers={"host": host}).status_code == 403
    assert client.post("/predict", json={"rows": []}, headers={"sec-fetch-site": "cross-site"}).status_code == 403


def test_a_token_guards_all_but_the_probes(folder):
    with endpoint(folder, token="sesame") as client:
        for given in ("", "Bearer", "Bearer sesam", "sesame", "Basic ?", "Basic c2VzYW1l", "Bearer \xe9".encode()):
            assert client.post("/predict", headers={"authorization": given}).status_code == 401
        assert {client.get(path).status_code for path in ("/metrics", "/docs", "/openapi.json")} == {401}
        assert client.get("/ready").json() == {"status": "ok", "version": None}
        assert client.get("/docs", auth=("anyone", "sesame")).status_code == 200
        client.headers.update({"authorization": "Bearer sesame", "host": "models.test"})
        assert ask(client, rows_of(1), task="tags").status_code == 200


def test_the_description_of_a_number_names_its_unit(tmp_path):
    forms = {"plain": "{}", "weight": "{} kg", "fee": "${}", "share": "{}%"}
    frame = pd.DataFrame({name: map(form.format, range(10, 70)) for name, form in forms.items()})
    path = write(frame.assign(label=["a", "b"] * 30), tmp_path / "a.csv")
    columns = InputColumns(prepared(settings_for(str(path), "label")).index().task)
    assert {each.name: each.description for each in columns.all} == {
        "plain": "A number.",
        "weight": "A number. Its unit is 'kg'.",
        "fee": "A number. Its unit is '$'.",
        "share": "A fraction, so 12% is 0.12.",
    }
