"""The adapter, against a stand-in for the original."""

import re
import shutil

import pytest

from opd_jax.environments import EnvironmentPool, miniature_shop
from opd_jax.errors import UserError
from tests.environments.games import say


def checkout(folder):
    (envs := folder / "web_agent_site/envs").mkdir(parents=True)
    shutil.copy(miniature_shop.__file__, envs / "web_agent_text_env.py")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkout(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="module")
def pool(folder):
    with EnvironmentPool("webshop", {"folder": folder}, workers=1) as pool:
        yield pool


def wanted(turn):
    pattern = r"task is to: Find me (.+?) with color: (.+?), and size: (\w+)"
    return re.search(pattern, turn.prompts[-1]).groups()


def open_the_product(pool, seeds):
    starts = pool.reset(seeds)
    found = pool.step({n: say(f"Search[{wanted(turn)[0]}]") for n, turn in starts.items()})
    return pool.step(
        {n: say(re.search(r"click\[b\d+\]", turn.prompts[-1])[0]) for n, turn in found.items()}
    )


def test_score_and_success_of_episodes_that_share_a_goal(pool):
    _, color, size = wanted(open_the_product(pool, {0: 2**30, 1: 2**30})[0])
    pool.step({0: say(f"click[{color}]"), 1: say(f"click[{color}]")})
    unfinished = pool.step({0: say(f"click[{size}]")})[0]
    turns = pool.step(dict.fromkeys((0, 1), say("click[Buy Now]")))
    assert (unfinished.done, unfinished.score, unfinished.valid) == (False, 0, True)
    assert [(t.done, t.success, t.score) for t in turns.values()] == [
        (True, True, 1.0),
        (True, False, 0.75),
    ]
    assert turns[0].kind in pool.describe().kinds == ("fashion", "garden")


def test_the_prompt_form(pool):
    start = pool.reset({0: 0})[0]
    assert "[\n'search[<your query>]',\n'click[search]',\n]" in start.prompts[0]
    page = pool.step({0: say("search[rug]")})[0]
    assert page.observation.startswith("'Back to Search' [SEP] 'Page 1 (Total results: 50)' [SEP] ")
    assert "[Observation 1: ''Search'', Action 1: 'search[rug]']" in page.prompts[0]
    assert "'click[next >]'," in page.prompts[0] and "<your query>" not in page.prompts[0]
    assert [prompt.count("Find me") for prompt in page.prompts] == [1, 1]


@pytest.mark.parametrize(
    "action", ["click[buy now]", "click[search]", "search[]", "search[<a> x]", "look[up]", "buy"]
)
def test_a_refused_action_leaves_the_page(pool, action):
    start = pool.reset({0: 0})[0]
    turn = pool.step({0: say(action)})[0]
    assert (turn.observation, turn.valid, turn.done) == (start.observation, False, False)


def test_splits_are_apart_and_every_worker_has_the_same_goals(pool, tmp_path):
    seeds = {seed: seed for seed in range(101)}
    train = pool.reset(seeds)
    with EnvironmentPool("webshop", {"folder": checkout(tmp_path)}, workers=2) as moved:
        assert moved.reset(seeds) == train
        assert moved.describe() == pool.describe()
    with EnvironmentPool("webshop", {"folder": tmp_path, "split": "test"}, workers=1) as test:
        assert (test.describe().games, pool.describe().games) == (500, 100)
        assert test.describe().digest != pool.describe().digest
        held_out = test.reset({seed: seed for seed in range(500)})
    assert train[100] == train[0]
    assert len(set(map(wanted, [*train.values(), *held_out.values()]))) == 600


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folder": None}, "Set the option folder"),
        ({"folder": "absent"}, "has no web_agent_site"),
        ({"split": "tests"}, "Did you mean test"),
        ({"num_products": 5}, "no search index"),
        ({"num_products": 100}, "800 goals, and its train split starts at goal 1500"),
    ],
)
def test_wrong_options(folder, options, message):
    with (
        EnvironmentPool("webshop", {"folder": folder} | options) as pool,
        pytest.raises(UserError, match=message),
    ):
        pool.describe()
