"""Options that the tests and the benchmarks share."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--real-data", type=Path, help="a folder of real data; its videos are in videos/")


@pytest.fixture(scope="session")
def real_data(request):
    return request.config.getoption("--real-data") or pytest.skip("needs --real-data")
