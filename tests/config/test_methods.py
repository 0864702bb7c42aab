import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.objectives import recipe

SELF = {"teacher.model": "", "teacher.weights": "initial"}
GRPO = {"objective.name": "grpo"}


def resolved(changes):
    groups = {"rollout.prompts": 4, "rollout.group_size": 2}
    return validation.resolve(opd_jax.load_config(overrides=groups | changes))


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({"teacher.weights": "live"}, "teacher.model=''"),
        ({"teacher.model": ""}, "teacher.weights"),
        ({"teacher.model": "", "objective.name": "sft", "responses.writer": "teacher"}, "is empty"),
        ({"teacher.template": "{problem} {privileged}"}, "Set data.privileged_key"),
        ({"teacher.template": "Be brief."}, "Add {problem}"),
        ({"data.privileged_key": "answer"}, "would not see"),
        ({"data.response_key": "answer"}, "responses.writer=data"),
        ({"responses.student_share": 0.5}, "Set responses.writer"),
        ({"responses.writer": "data"}, "rollout.prompts=8"),
        ({"responses.writer": "teacher", "environment.name": "alfworld"}, "the student acts"),
        ({"responses.rewrite_template": "{problem}"}, "no {draft}"),
        (GRPO | {"rollout.group_size": 1}, "2 or more"),
        (GRPO | {"rollout.temperature": 0}, "above 0"),
        (GRPO | {"objective.reward_weight": 1}, "grpo itself"),
        ({"objective.reward_weight": 1, "responses.writer": "teacher"}, "own responses"),
        ({"objective.reward_options.clop": 1}, "clip or dual_clip"),
        ({"objective.name": "sampled", "objective.anchor_share": 0.2}, "forward_kl"),
        ({"lora.targets": "q_prog"}, "Did you mean q_proj"),
        (SELF | {"tasks.a.teacher.weights": "ema", "tasks.b.weight": 2}, "all tasks or for none"),
    ],
)
def test_choices_that_do_not_go_together_are_refused(changes, fix):
    with pytest.raises(opd_jax.UserError) as raised:
        recipe.from_settings(resolved(changes).objective)
    assert fix in str(raised.value)


@pytest.mark.parametrize(
    ("changes", "caveat"),
    [
        (SELF, "nothing to learn"),
        (SELF | {"student.system_prompt": "Be brief."}, "nothing to learn"),
        (SELF | {"teacher.system_prompt": "Be brief."}, None),
        (SELF | {"objective.reward_weight": 1}, None),
        ({"objective.name": "sft"}, "own responses"),
        (GRPO | {"mask.stop": "mask"}, "has no teacher"),
        ({"objective.name": "sampled", "responses.writer": "teacher"}, "is not the student"),
    ],
)
def test_likely_mistakes_are_pointed_out(changes, caveat):
    found = recipe.caveats(resolved(changes), informs_teacher=False)
    assert [caveat in text for text in found] == [True] * bool(caveat)
