"""The manual matches the code, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub("`.*?`", "", prose(page))
    ):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_api_reference_is_up_to_date():
    pytest.importorskip("lightning")
    from docs import make_api

    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "run `python -m docs.make_api`"


def test_every_public_function_and_class_has_an_example():
    pytest.importorskip("lightning")
    from docs import make_api

    objects = {name: value for section in make_api.public_names().values() for name, value in section.items()}
    ours = {name: value for name, value in objects.items() if value.__module__.startswith("fastdims")}
    assert [name for name, value in ours.items() if "Example" not in (value.__doc__ or "")] == []
