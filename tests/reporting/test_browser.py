"""The page in headless Chromium."""

import pytest

import opd_jax
from tests.reporting import browser, workdirs

pytestmark = pytest.mark.skipif(not browser.PROGRAM, reason="chromium is not on PATH")

MARKUP = "</script><script>window.ran=1</script><img src=x onerror=ran=1><!--{{ 7*7 }}$\\frac{$\"'"
UNSEEN, SPELLED = "\x00\x1b\u202e\ud800", "\\x00\\x1b\\u202e\\ud800"
LONG = "w" * 300
BOX = "#responses .tokens"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root, odd = tmp_path_factory.mktemp("report"), MARKUP + UNSEEN + LONG
    first = workdirs.run(root / ("<img src=x onerror=ran=1>$a^{$\x1b" + "w" * 99), note=odd)
    second = workdirs.run(root / "plain", note="", student={"model": odd})
    for step in (0, 2):
        workdirs.log(first, step, {f"eval/{odd[-20:]}$^{{$/kl": step, odd: step})
        workdirs.evaluate(second, step, "sums", [True, step > 0])
    workdirs.log(second, 0, {"eval/sums/teacher_pass@1": 0.9})
    concern = {"step": 1, "message": odd, "cause": odd, "fix": {odd: odd}, "evidence": {odd: odd}}
    workdirs.write(first / "alarms.jsonl", [concern])
    workdirs.write(first / "doctor.json", {"findings": [concern | {"severity": odd}]})
    tokens = ["Two", " plus", "", MARKUP, UNSEEN, LONG, *["a", "b"] * 12]
    row = workdirs.response(tokens, [0.8, 0.3, *[0.5] * 28], [0.2, 0.6, None, *[0.9] * 27])
    row["loss_mask"][2] = 0
    row |= dict.fromkeys(("prompt", "draft", "answer", "writer", "status"), odd)
    workdirs.write(first / "rollouts/2.jsonl", [row])
    later = workdirs.response(["later"], teacher_logprobs=None)
    workdirs.write(first / "rollouts/1.jsonl", [later])
    return opd_jax.report([first, second])


@pytest.fixture(scope="module")
def chromium():
    with browser.started() as page:
        yield page


@pytest.fixture
def page(chromium, report):
    chromium.open(report, width=390, height=800)
    yield chromium
    assert not chromium.heard("Runtime.exceptionThrown")
    # It would log whatever the page's own policy had to block.
    assert not chromium.heard("Log.entryAdded")
    asked = {event["request"]["url"] for event in chromium.heard("Network.requestWillBeSent")}
    assert {url for url in asked if not url.startswith("data:")} == {report.as_uri()}


def tip(page):
    return page.run("(tip => tip.hidden ? '' : tip.textContent)(document.getElementById('tip'))")


def test_odd_text_stays_text_and_fits_a_phone(page):
    page.run("document.querySelectorAll('details').forEach((fold) => (fold.open = true))")
    page.settle()
    assert page.run("window.ran") is None
    assert page.run("document.querySelectorAll('script:not([type])').length") == 1
    assert page.run("[...document.images].every((i) => i.closest('figure') && i.naturalWidth)")
    boxes = page.run(f"[...document.querySelectorAll('{BOX}')].map((box) => box.textContent)")
    assert boxes == [f"Two plus{MARKUP}{SPELLED}{LONG}{'ab' * 12}", "later"]
    for place in (".concern", "#differences", ".response pre", "#curves"):
        assert MARKUP + SPELLED in page.run(f"document.querySelector('{place}').textContent")
    page.hover(f"{BOX} span:nth-child(6)")
    assert page.run("document.getElementById('tip').getBoundingClientRect().right") <= 390
    assert page.run("document.documentElement.scrollWidth") <= 390


def test_pointer_finger_and_keyboard_show_both_probabilities(page):
    page.hover(f"{BOX} span")
    assert "student  0.800" in tip(page) and "teacher  0.200" in tip(page)
    assert "not masked" in tip(page)
    page.hover("#responses h2")
    assert not tip(page)
    page.tap(f"{BOX} span:nth-child(2)")
    assert "student  0.300" in tip(page) and "teacher  0.600" in tip(page)
    page.run("[...document.querySelector('.response').querySelectorAll('pre')].at(-1).focus()")
    page.press("Tab", 9)
    page.press("Home")
    assert '"Two" at position 0' in tip(page)
    page.press("ArrowRight")
    page.press("ArrowRight")
    assert "teacher  not scored" in tip(page) and "masked: no loss" in tip(page)


def test_the_colour_follows_the_sign_of_the_gap_or_the_chosen_model(page):
    def colours():
        styles = page.run(
            f"[...document.querySelectorAll('{BOX} span')].map((s) => s.style.backgroundColor)"
        )
        return [[float(part) for part in style[5:-1].split(",")] for style in styles[:2]]

    disliked, liked = colours()
    assert disliked[0] > disliked[2] and liked[2] > liked[0] and disliked[3] > liked[3]
    page.run("colouring.value = 'teacher'; colouring.dispatchEvent(new Event('change'))")
    assert [colour[3] for colour in colours()] == pytest.approx([0.2, 0.6], abs=0.01)
