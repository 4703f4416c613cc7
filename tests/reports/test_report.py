import re
from pathlib import Path

import pandas as pd
import pytest
from samples import Project, shapes, shapes_job, write
from sklearn.metrics import precision_recall_fscore_support

import shardfit
from shardfit.learning.metrics.tallies import Errors
from shardfit.reports.errors import confusion_counts

SCRIPT, IMAGE = "<script>document.title='run'</script>", '"><img src=http://127.0.0.1:1/x>$x^$ 大'

OVERLAPPING_LABELS = """() => {
    const boxes = [...document.querySelectorAll("svg text")].map(each => each.getBoundingClientRect());
    const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
    return boxes.filter((box, at) => boxes.slice(0, at).some(other => overlap(box, other)));
}"""


def with_odd_names(frame):
    frame = frame.drop(columns="price").replace({"big": SCRIPT, "small": IMAGE, "red": "</svg><b>"})
    # Rows keep their sides from night to night only if they can be told apart.
    frame = frame.assign(row_id=[f"r{len(frame)}-{each}" for each in range(len(frame))])
    return frame.rename(columns={"mass": "<i>mass"})


@pytest.fixture(scope="module")
def judged(prefect_url, tmp_path_factory):
    """A challenger whose new rows are all wider by 1 than the champion's."""
    project = Project(tmp_path_factory.mktemp("report"), has_dev=True)
    write(with_odd_names(shapes(300, seed=99)), project.folder / "dev.csv")
    write(with_odd_names(shapes(2000)), project.data / "0.csv")
    project.retrain()
    write(with_odd_names(shapes(2000)).eval("width = width + 1"), project.data / "0.csv")
    settings = ("tracking.report=true", "retrain.margin=0", "retrain.segments=[colour]")
    return project, project.retrain(*settings, accept_data=True)


@pytest.fixture
def page(judged, browser):
    page = browser.new_page()
    page.requests_made, page.problems = [], []
    page.on("request", lambda request: page.requests_made.append(request.url))
    page.on("console", lambda message: page.problems.append(message.text))
    page.on("pageerror", lambda error: page.problems.append(error))
    page.goto(Path(judged[1].challenger.report).as_uri())
    yield page
    page.close()


def cells(page, selector):
    return [row.locator("td").all_text_contents() for row in page.locator(f"{selector} tr").all()[1:]]


def test_the_page_fetches_nothing_and_labels_stay_text(page, judged):
    assert (page.requests_made, page.problems) == ([page.url], [])
    assert page.locator("script, img, b, i").count() == 0 and page.title().startswith("sample: run")
    assert {row[0] for row in cells(page, ".mistakes")} == {SCRIPT, IMAGE}
    assert "<script>" in page.locator(".mistakes svg").text_content()
    assert judged[1].reason in page.locator(".verdict").inner_text()
    for section in ("#curves", ".mistakes", ".drift", "#timeline"):
        assert page.locator(f"{section} svg").bounding_box()["height"] > 50


def test_its_figures_are_scikit_learns(page, judged):
    project, result = judged
    dev = pd.read_csv(project.folder / "dev.csv")
    predicted = shardfit.load(result.challenger.model).predict(dev).prediction
    for label, count, *shown in cells(page, ".mistakes"):
        *expected, support = (each[0] for each in precision_recall_fscore_support(dev.label, predicted, labels=[label]))
        assert int(count) == support and list(map(float, shown)) == pytest.approx(expected, abs=1e-4)
    accuracy = next(row for row in cells(page, "#comparison") if row[0] == "accuracy")
    champion = shardfit.load(f"{project.config}@1").evaluate(dev)["accuracy"]
    assert list(map(float, accuracy[1:3])) == pytest.approx([(predicted == dev.label).mean(), champion], abs=1e-4)


def test_drift_finds_the_column_that_moved(page):
    shifts = {row[0]: float(row[1].rstrip("%")) for row in cells(page, ".drift")}
    # Two normal distributions one deviation apart are 2 * Phi(0.5) - 1 apart at most.
    assert shifts == {"(target)": 0, "width": pytest.approx(38.3, abs=4), "<i>mass": 0, "colour": 0}


def test_only_a_difference_beyond_its_interval_has_a_colour(page):
    rows = cells(page, "#comparison")
    assert "macro F1" in [row[0] for row in rows]
    for row, shown in zip(rows, page.locator("#comparison td.nowrap").all(), strict=True):
        low, high = map(float, re.search(r"\((\S+) to (\S+)\)", row[3]).groups())
        assert ("within" in shown.get_attribute("class")) == (low <= 0 <= high) == (row[4] == "")
    assert {row[1] for row in cells(page, "#segments")} == {"</svg><b>", "blue", "grey"}


def test_it_opens_with_the_state_and_shows_the_drift_of_the_new_rows(prefect_url, tmp_path, cli, browser):
    project = Project(tmp_path)
    settings = ("tasks.main.type=regression", "tasks.main.target=price")

    def add(name, rows, change="price = price"):
        write(rows.drop(columns="label").eval(change).eval("price = price * 400"), project.data / name)

    add("0.csv", shapes(2000))
    project.retrain(*settings)
    add("1.csv", shapes(200, seed=1), "mass = mass * 1000")
    with pytest.raises(shardfit.InputError):
        project.retrain(*settings)
    add("1.csv", shapes(200, seed=1), "width = width + 1")
    result = project.retrain(*settings, accept_data=True)
    assert cli("report", project.config, *(f"--set={each}" for each in settings))[0] == 0
    page = browser.new_page()
    page.goto(Path("sample-report.html").absolute().as_uri())

    state = page.locator("body > section").first
    assert f"version {result.version}" in state.inner_text() and "latest 200 rows" in state.inner_text()
    nights = [each.get_attribute("class") for each in state.locator(".strip a").all()]
    assert nights == ["promoted", "stopped", result.decision]
    state.locator(".strip .stopped").click()
    assert "200\xa0new" in page.locator("tr:target").inner_text() and "'mass'" in page.locator("tr:target").inner_text()
    assert "skill" in page.locator("#track-record svg").text_content()
    assert not re.search(r"\de[+-]?\d\d?\b|\d{5}\.\d", page.locator("#comparison").inner_text())
    # Among all rows it would be an eleventh of that.
    shifts = {row[0]: float(row[1].rstrip("%")) for row in cells(page, ".drift")}
    assert shifts["width"] == pytest.approx(38.3, abs=8)
    assert page.evaluate(OVERLAPPING_LABELS) == []
    page.close()


def test_the_command_writes_the_same_page(judged, cli):
    project, result = judged
    assert cli("report", project.config)[0] == 0
    assert Path("sample-report.html").read_text() == Path(result.challenger.report).read_text()
    cli("report", f"{project.config}@1", "-o", "first.html")
    assert "Promoted as version 1." in Path("first.html").read_text()


def test_training_ends_with_a_report(train, tmp_path):
    job = shapes_job(tmp_path, type="regression", target="mass")
    assert "Residuals on the dev rows" in Path(train(job, "tracking.report=true").report).read_text()


def test_a_matrix_of_many_labels_loses_no_row():
    confusion = [(truth, choice, truth + 1) for truth in range(40) for choice in {truth, truth // 2}]
    names, counts = confusion_counts(Errors(confusion=confusion), list(map(str, range(40))))
    assert len(names) == 15 and names[-1] == "(26 others)"
    assert sum(map(sum, counts)) == sum(count for *_, count in confusion)
