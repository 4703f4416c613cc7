import pytest


@pytest.fixture
def tried_in_this_process(monkeypatch):
    """The trial still resumes and reloads the module, but spares a test that is not about it the fresh process."""
    monkeypatch.setattr("shardfit.learning.modules.source.ModuleClass.is_importable", lambda _: False)


@pytest.fixture
def tried_in_a_fresh_process(tried_in_this_process, monkeypatch):
    monkeypatch.undo()
