"""Each test runs on the stand-ins, and on the real repositories that the options point to."""


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    if "opennmt_place" in metafunc.fixturenames:
        places = [2, 3, *(option("--opennmt") or [])]
        metafunc.parametrize("opennmt_place", places, ids=lambda p: getattr(p, "name", f"stand-in {p}"))
    if "summarizer_place" in metafunc.fixturenames:
        places = [None, *filter(None, [option("--pointer-summarizer")])]
        metafunc.parametrize("summarizer_place", places, ids=lambda place: "real" if place else "stand-in")
