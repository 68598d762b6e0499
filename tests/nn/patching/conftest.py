"""Each test runs on the stand-ins, and on the real repositories that the options point to."""

from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--fairseq", type=Path, help="a checkout of facebookresearch/fairseq")


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    if "opennmt_source" in metafunc.fixturenames:
        sources = [2, 3, *(option("--opennmt") or [])]
        metafunc.parametrize("opennmt_source", sources, ids=lambda p: getattr(p, "name", f"stand-in {p}"))
    if "opennmt_release" in metafunc.fixturenames:
        metafunc.parametrize("opennmt_release", option("--opennmt") or [], ids=lambda folder: folder.name)
    if "summarizer_source" in metafunc.fixturenames:
        sources = [None, *filter(None, [option("--pointer-summarizer")])]
        metafunc.parametrize(
            "summarizer_source", sources, ids=lambda source: "real" if source else "stand-in"
        )
