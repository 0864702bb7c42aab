"""What the manual points to exists: pages, headings, settings and configs."""

import re

import pytest

import opd_jax
from opd_jax.config import overrides, schema, validation
from tests.manual import pages

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=pages.name)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", pages.prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https://)([^)]+)\)", re.sub(r"`[^`]+`", "", pages.prose(page)))


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_reach_their_files_and_headings(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    table = pages.prose(pages.README).partition("## Manual")[2]
    assert [name for name in map(pages.name, pages.PAGES[1:]) if f"({name})" not in table] == []


@each_page
def test_the_settings_that_a_page_names_exist(page):
    text = pages.prose(page)
    if page.name == "migrating.md":  # Only the middle column is sure to be ours.
        text = " ".join(re.findall(r"(?m)^\|[^|]*\|([^|]*)\|", text))
    groups = "|".join(validation.field_types(schema.Settings))
    for span in pages.spans(text):
        key = re.fullmatch(rf"(?:--config\.)?((?:{groups})\.[\w.]*\w)(=.*)?", span)
        is_file_or_function = re.search(r"\.(py|jsonl?)$|^rollout\.sampler\.", span)
        if key and not is_file_or_function and not re.fullmatch(r"\w+\.NAME", key[1]):
            overrides.type_of(key[1])


def test_the_configs_that_the_manual_names_load():
    text = " ".join(page.read_text(encoding="utf-8") for page in pages.PAGES)
    named = set(re.findall(r"configs/\w+\.py(?::[a-z0-9_,]*[a-z0-9])?", text))
    for spec in named:
        assert opd_jax.load_config(spec).student.model
    bundled = {f"configs/{path.name}" for path in pages.ROOT.glob("configs/*.py")}
    assert bundled == {spec.partition(":")[0] for spec in named}
