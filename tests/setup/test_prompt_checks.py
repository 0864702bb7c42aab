"""Templates that would spoil the prompts, and prompts that a model cannot read."""

import logging
import shutil

import pytest

import opd_jax
from opd_jax import UserError, main
from opd_jax.config import schema, templates, validation
from opd_jax.data import problem_table
from opd_jax.setup.task_set import TaskSet
from opd_jax.text.chat import ChatFormat
from tests import tiny

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
UNUSABLE = [
    ("", "is empty"),
    (" \n", "is empty"),
    ("{# nothing #}", "drops the user's message"),
    (tiny.CHATML.replace("m.content", "m.text"), "drops the user's message"),
    (TURNS, "has no generation prompt"),
    (TURNS + "<|im_end|>", "has no generation prompt"),
    ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "has no generation"),
]


def chat(template, **settings):
    return ChatFormat("teacher", tiny.make_tokenizer(template), schema.Model("m", **settings))


@pytest.mark.parametrize(("template", "fault"), UNUSABLE)
def test_an_unusable_chat_template_is_refused_by_name(template, fault):
    with pytest.raises(UserError, match=f"teacher's chat template, of m, {fault}"):
        chat(template).check_template()


def test_templates_that_need_no_generation_prompt_pass_and_one_that_drops_some_text_does_not():
    instructed = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | upper }} [/INST]"
        "{% elif m.role == 'assistant' %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    first_only = chat("{{ messages[0].content | tojson }}")
    for usable in (chat(instructed), chat(tiny.BRACKETS), first_only):
        usable.check_template()
        assert usable.encode([[{"role": "user", "content": ' Say "é"\n'}]])
    with pytest.raises(UserError, match="leaves a system message out"):
        chat(instructed, system_prompt="Be brief.").check_template()
    with pytest.raises(UserError, match="drops the user's message: 'Why"):
        first_only.encode(
            [[{"role": "system", "content": "Hi"}, {"role": "user", "content": "Why"}]]
        )


@pytest.mark.parametrize("command", ["train", "doctor", "eval", "write"])
def test_every_command_refuses_them(pair, tmp_path, capsys, command):
    model = shutil.copytree(pair.student, tmp_path / "model")
    own = {"student.model": model, "teacher.model": model, "eval.sources": "builtin:sums"}
    flags = [command, f"--workdir={tmp_path / 'run'}"]
    for template, fault in (UNUSABLE[0], UNUSABLE[4]):
        (model / "chat_template.jinja").write_text(template)
        assert main.main([*flags, *pair.flags(own)]) == 2
        assert f"of {model}, {fault}" in capsys.readouterr().err
    assert main.main([*flags, *pair.flags(own | {"teacher.template": "{problem} {sibling}"})]) == 2
    assert "teacher.template has {sibling}" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["teacher.template", "responses.rewrite_template"])
def test_only_braces_that_look_like_a_placeholder_must_be_one(pair, key):
    def check(text):
        draft = "{draft}" * key.startswith("responses")
        config = pair.config({key: f"{draft}{{problem}}{text}", "responses.writer": "rewrite"})
        templates.check_placeholders(validation.resolve(config))

    check(r" \boxed{} {x+1} \boxed{answer} \frac{a}{b} \sqrt[3]{x} x^{n} \{y\} {{z}} {1} { hint }")
    for text in ("{sibling}", r" \boxed{} {sibling}", r"\n{sibling}"):
        with pytest.raises(UserError, match=f"{key} has {{sibling}}"):
            check(text)


@pytest.mark.parametrize("small", [100, 2])
def test_a_prompt_past_a_models_context_is_skipped_and_counted(
    pair, tmp_path, monkeypatch, caplog, small
):
    monkeypatch.setattr(problem_table, "SMALL", small)
    teacher = shutil.copytree(pair.teacher, tmp_path / "teacher")
    tiny.edit_json(teacher / "config.json", max_position_embeddings=100)
    rows = [{"prompt": text} for text in [*tiny.PROMPTS, "x" * 200]]
    data = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    source = tiny.write_jsonl(tmp_path / "quiz.jsonl", [{"prompt": "y" * n} for n in (9, 200)])
    changes = {"teacher.model": teacher, "data.source": data, "eval.sources": source}
    with caplog.at_level(logging.WARNING):
        task = TaskSet(validation.resolve(pair.config(changes))).first
    drawn = {e.problem.text for step in range(1, 6) for e in task.data.for_step(step)}
    assert drawn == set(tiny.PROMPTS) and task.data.skipped == 1
    assert task.data.longest[1] <= 100 and task.benchmarks[0].size == 1
    assert "the teacher's context of 100 tokens" in caplog.text


def test_with_eval_every_0_the_sources_are_scored_after_the_last_step(pair, tmp_path):
    source = tiny.write_jsonl(tmp_path / "quiz.jsonl", [{"prompt": "1 + 1?", "answer": "2"}])
    rows = opd_jax.train(pair.config({"eval.sources": source}), tmp_path / "run").metrics
    assert [row["step"] for row in rows if "eval/quiz/pass@1" in row] == [2]
