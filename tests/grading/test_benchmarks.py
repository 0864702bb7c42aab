"""A sample of what `benchmarks/grading.py` measures in full."""

import pytest

from benchmarks import grading
from opd_jax.grading import GraderPool
from tests import tiny


@pytest.fixture(scope="module")
def pools():
    with GraderPool(workers=1, seconds=30) as pool, GraderPool(grading.is_read, 30, 1) as strict:
        yield pool, strict


@pytest.mark.parametrize("name", grading.FILES)
def test_references_match_themselves_and_no_others(name, request):
    file = tiny.shared_file(f"data/benchmarks/{name}")
    results = grading.measure(file, *request.getfixturevalue("pools"), problems=10, others=1)
    for check, outcomes in results.items():
        assert outcomes
        assert [outcome for outcome in outcomes if not outcome.passed] == [], check
    assert sum(not outcome.by_text for outcome in results["rewritten"]) >= 8
