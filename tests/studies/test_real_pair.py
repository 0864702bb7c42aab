import re

import pytest

from benchmarks import real_pair
from tests import tiny


@pytest.mark.slow
def test_both_arms_are_scored_alike_on_problems_that_they_never_saw(pair, tmp_path):
    small = {"student.model": str(pair.student), "teacher.model": str(pair.teacher), "steps": 2}
    printed = real_pair.run(tmp_path, real_pair.SETTINGS | small, test_problems=6)
    train, test = (tiny.read_jsonl(tmp_path / f"{name}.jsonl") for name in ("train", "test"))
    assert len(test) == 6 and not any(row in train for row in test)
    topk, sampled, _ = map(float, re.findall(r"eval/ungraded/kl  (\S+)", printed))
    difference = float(re.search(r"ungraded +kl +(\S+)", printed)[1])
    assert difference == pytest.approx(topk - sampled, abs=2e-3)
