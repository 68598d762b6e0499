from functools import cache

import pytest

from tests.video.files import AWKWARD


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """The file of that name in `AWKWARD`, made once."""
    return cache(lambda name: AWKWARD[name](tmp_path_factory.mktemp("video") / name))


@pytest.fixture
def plain(awkward):
    return awkward("plain.mp4")
