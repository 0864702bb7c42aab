import re

import numpy as np
import pytest
import transformers

from opd_jax.grading import Attempt
from opd_jax.studies.lab import journeys, language

WORLD = journeys.World(48)


def solved(writer, count):
    random = np.random.default_rng(0)
    for journey in WORLD.journeys("land", "training", count):
        route = WORLD.route(journey, writer, random)
        yield journey, route, journeys.solution(journey, route, journeys.wording(writer, random))


def test_no_problem_is_in_two_splits():
    splits = "test", "validation", "training"
    test, validation, training = (
        set(WORLD.journeys("land", split, 5000, seed)) for seed, split in enumerate(splits)
    )
    assert len(test | validation | training) == 15_000
    assert {journey.roads[-1] for journey in test} == {0, 1, 2, 3}


def test_an_experts_solutions_follow_one_map_and_are_graded_right():
    roads = {}
    for journey, _, text in solved(journeys.Writer(), 300):
        town = journeys.TOWNS[journey.start]
        days = re.findall(r"(north|east|south|west) (?:to|until) (\w+)", text)
        assert [road for road, _ in days] == re.findall(r"day-(\w+)", journey.prompt)
        for road, reached in days:
            assert roads.setdefault((town, road), reached) == reached
            town = reached
        assert town == WORLD.answer(journey)
        assert journeys.is_right(Attempt(journey.prompt, text, town, False))
        assert not journeys.is_right(Attempt(journey.prompt, text, town, True))
        assert not journeys.is_right(Attempt(journey.prompt, text, "nowhere", False))


def test_a_careless_writer_errs_as_often_as_it_should():
    right = [
        journeys.TOWNS[route[day + 1]]
        == WORLD.answer(journeys.Journey("land", route[day], (road,)))
        for journey, route, _ in solved(journeys.Writer(reliability=0.77), 1000)
        for day, road in enumerate(journey.roads)
    ]
    assert np.mean(right) == pytest.approx(0.77, abs=0.04)


def test_the_dialects_share_a_vocabulary_and_differ_in_markers_and_stops(tmp_path):
    both = []
    for dialect in language.USUAL, language.ODD:
        language.save_dialect(tmp_path, dialect)
        both.append(transformers.AutoTokenizer.from_pretrained(tmp_path))
    usual, odd = both
    assert usual.get_vocab() == odd.get_vocab() and len(usual) == 512
    assert usual.eos_token_id != odd.eos_token_id
    assert (usual.tokenize("<think>"), odd.tokenize("</think>")) == (
        ["<", "think", ">"],
        ["</th", "ink", ">"],
    )
    for forms in journeys.USUAL_FORMS, journeys.FOREIGN_FORMS:
        for *_, text in solved(journeys.Writer(forms=forms), 50):
            for tokenizer in both:
                ids = tokenizer.encode(text)
                assert tokenizer.decode(ids) == text and 64 <= len(ids) < 88
