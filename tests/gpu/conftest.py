"""`make gpu` runs these tests on CUDA. The suite runs the same ones on the CPU, which checks the tests themselves."""

import pytest
import torch
from local_workers import Workers, two_workers


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def gpu_cluster():
    """Two worker processes, which share the GPU if there is only one."""
    with two_workers("cuda") as started:
        yield started


@pytest.fixture
def workers(request, device):
    cluster = request.getfixturevalue("gpu_cluster" if device == "cuda" else "cluster")
    cluster.wait_for_workers(2, timeout=120)
    yield Workers(cluster, device)
    cluster.wait_for_workers(2, timeout=120)
