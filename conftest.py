"""Options that the tests and the benchmarks share."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--real-data", type=Path, help="a folder of real data; its videos are in videos/")
    parser.addoption("--opennmt", type=Path, action="append", help="a folder that holds OpenNMT-py's onmt/")
    parser.addoption("--pointer-summarizer", type=Path, help="a checkout of atulkum/pointer_summarizer")
    parser.addoption("--results", type=Path, help="benchmarks: a JSON file to add the results to")
    parser.addoption("--tiny", action="store_true", help="benchmarks: rehearse at tiny sizes")
    parser.addoption("--compiled", action="store_true", help="benchmarks: run torch.compile on the CPU too")


@pytest.fixture(scope="session")
def real_data(request):
    return request.config.getoption("--real-data") or pytest.skip("needs --real-data")
