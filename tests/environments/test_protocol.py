"""The parts of a worker, in this process."""

import enum

import pytest

from opd_jax.environments import Observation, Situation, actions, classes
from opd_jax.environments.prompts import PromptForm, default_prompt
from opd_jax.environments.worker import RunningEpisode
from opd_jax.errors import UserError
from tests.environments import games
from tests.environments.games import Counter


@pytest.mark.parametrize(
    ("response", "action"),
    [
        ("<think>a</think>\n<action> go\n</action> and so on", "go"),
        ("<think><action>no</action></think><action>go</action><action>no</action>", "go"),
        ("<think><action>go</action></think>", "go"),
        ("I use <action> tags: <action>go</action>", "go"),
        ("<action>go", None),
        ("</action>go<action>", None),
        ("<action> </action>", None),
    ],
)
def test_tagged_action(response, action):
    assert actions.tagged_action(response) == action


def test_hooks_replace_the_prompt_and_the_parser():
    class Terse(Counter):
        def prompt(self, situation):
            return f"{situation.steps} {situation.history} {situation.observation}"

        def parse(self, response):
            return response[1:] if response.startswith("+") else None

    episode = RunningEpisode(Terse(), 1, history=1)
    episode.reset()
    assert episode.step("+2").prompts == ("1 (('total 1', '2'),) total 3", "1 () total 3")
    turn = episode.step("x" * 500 + "y")
    assert (turn.action, turn.valid) == ("x" * 29 + "y", False)


def test_a_string_named_prompt_is_no_hook():
    environment = Counter()
    environment.prompt = "Count."
    assert "total 0" in RunningEpisode(environment, 0, 2).reset().prompts[0]


def test_the_default_prompt_lists_the_admissible_actions():
    assert "'go, now', 'stay'" in default_prompt(Situation("", "x", ("go, now", "stay"), (), 0))


def test_turns_hold_only_plain_types():
    class Sees(Counter):
        def reset(self, seed):
            return Observation("x", done=1, score=3, kind=enum.StrEnum("Kind", "easy").easy)

    turn = RunningEpisode(Sees(), 0, 0).reset()
    assert [type(value) for value in (turn.done, turn.score, turn.kind)] == [bool, float, str]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda: ("text", {}), "must return an Observation"),
        (lambda: Observation(3), "text must be a string"),
        (lambda: Observation("x", admissible="go"), "not one string"),
        (lambda: Observation("x", score=float("nan")), "finite"),
    ],
)
def test_wrong_answers_are_named(answer, message):
    environment = Counter()
    environment.reset = lambda seed: answer()
    with pytest.raises((TypeError, ValueError), match=message):
        RunningEpisode(environment, 0, 2).reset()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("alfword", "Did you mean alfworld"),
        ("absent.module:Game", "absent.module is not on Python's path"),
        ("absent.py:Game", "absent.py does not exist"),
        (f"{games.__name__}:Countr", "Did you mean Counter"),
        ("pathlib:Path", "no method reset"),
        (Counter(), "a class or the name of one"),
    ],
)
def test_wrong_names(name, message):
    with pytest.raises(UserError, match=message):
        classes.find_class(name)


def test_wrong_options():
    class Needy:
        def __init__(self, size, **more): ...

    with pytest.raises(UserError, match=r"no option targt\. Did you mean target"):
        classes.check_options(Counter, {"targt": 1})
    with pytest.raises(UserError, match="missing a required argument: 'size'"):
        classes.check_options(Needy, {"other": 1})


_SOURCE = """
import functools
WORDS = {"a": ["x"]}
FOLDER = "/here"
UNUSED = 1
@functools.cache
def helper(n=2):
    return helper(n - 1) if n else WORDS
class Base:
    limit = 3
    @staticmethod
    def rule(): return 4
    @property
    def size(self): return 5
class Game(Base):
    def reset(self, seed): return [helper() for _ in FOLDER], super().rule()
"""


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ('"x"', '"y"', True),
        ("n=2", "n=1", True),
        ("n - 1", "n + 1", True),
        ("3", "6", True),
        ("4", "6", True),
        ("5", "6", True),
        ("UNUSED = 1", "UNUSED = 2\n\n", False),
        ("/here", "/there", False),
    ],
)
def test_the_outline_covers_what_the_class_uses(old, new, changes):
    def outline(source):
        exec(source, scope := {"__name__": "notebook"})
        return classes.outline(scope["Game"])

    assert (outline(_SOURCE.replace(old, new)) != outline(_SOURCE)) == changes


def test_a_prompt_without_history_keeps_the_goal_and_braces_stay_text():
    form = PromptForm("{task_description}|{current_observation}", "{current_observation}", str)
    assert form(Situation("win", "{step_count}", (), (), 0)) == "{step_count}"
    assert form(Situation("win", "{0}", (), (), 3)) == "win|{0}"


@pytest.mark.parametrize(
    ("template", "message"),
    [("{", "no format string"), ("{curent_step}", "mean current_step"), ("x", "must contain")],
)
def test_wrong_templates(template, message):
    with pytest.raises(UserError, match=message):
        PromptForm(template, "{current_observation}", str)
