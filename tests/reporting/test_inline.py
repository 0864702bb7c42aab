"""`view`: the report, or parts of it, in a notebook."""

import html
import re

import pytest

import opd_jax
from opd_jax.reporting import drawing
from tests.reporting import browser, workdirs

MARKUP = '"><b>&amp;'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    metrics = [{"step": step, "train/loss": 1 / step, "objective/mass": 0.5} for step in (1, 2)]
    folder = workdirs.run(tmp_path_factory.mktemp("view"), metrics)
    workdirs.write(folder / "rollouts/2.jsonl", [workdirs.response([MARKUP, *"ab" * 12])])
    return folder


def charts(view):
    return re.findall(r'alt="Chart: ([^"]*)"', view.html)


@pytest.mark.parametrize(
    ("only", "titles"),
    [
        ("verdict", []),
        ("agreement", ["Step 2"]),
        ("loop", ["A loop of 20 tokens at step 2"]),
        (["objective/mass", "train/loss"], ["objective/mass", "Loss"]),
    ],
)
def test_only_what_is_named_is_drawn(run, monkeypatch, only, titles):
    drawn = []
    monkeypatch.setattr(drawing, "image", lambda chart: drawn.append(chart) or "")
    view = opd_jax.view(run, only=only)
    assert charts(view) == titles and len(drawn) == len(titles)
    assert ('id="verdict"' in view.html) == (only == "verdict")
    assert 'id="responses"' not in view.html


def test_a_frame_holds_the_whole_report_and_no_file_is_written(run):
    view = opd_jax.view(run)
    assert not (run / "report.html").exists()
    assert html.unescape(re.search(r'srcdoc="([^"]*)"></iframe>$', view._repr_html_())[1]) == (
        view.html
    )
    written = opd_jax.report(run, output=run / "whole.html").read_text()
    for section in ("verdict", "evaluation", "curves", "responses", "settings"):
        assert workdirs.text(view.html, section) == workdirs.text(written, section)
    assert len(charts(view)) == written.count("<img ") == 4


@pytest.mark.parametrize(
    ("only", "message"),
    [
        ("loops", "no part loops. Did you mean loop?"),
        ("train/los", "no logged metric train/los. Did you mean train/loss?"),
        (3, "Give names"),
    ],
)
def test_a_wrong_name_is_explained(run, only, message):
    with pytest.raises(opd_jax.UserError, match=re.escape(message)):
        opd_jax.view(run, only=only)


@pytest.mark.skipif(not browser.PROGRAM, reason="chromium is not on PATH")
def test_in_a_browser_the_frame_fits_its_page_and_colours_its_tokens(run, tmp_path):
    (tmp_path / "cell.html").write_text(opd_jax.view(run, only="loop")._repr_html_())
    with browser.started() as page:
        page.open(tmp_path / "cell.html")
        page.settle()
        page.settle()
        assert page.run("frames[0].document.querySelector('.tokens span').textContent") == MARKUP
        content = page.run("frames[0].document.documentElement.offsetHeight")
        assert 0 <= page.run("frames[0].innerHeight") - content <= 2
        assert not page.heard("Runtime.exceptionThrown")
