"""A shrunken study, run through the command line."""

import contextlib
import io
import json

import matplotlib.image
import numpy as np
import pytest

from opd_jax.studies.toy import report, training
from opd_jax.studies.toy.__main__ import main
from opd_jax.studies.toy.settings import Settings

SMALL = Settings(
    gammas=(0.0, 1.0),
    seeds=(1, 2),
    batch=32,
    width=8,
    horizon=5,
    iterations=400,
    teacher_iterations=300,
    learning_rate=1e-2,
    horizons=(2, 5),
    measured_walks=256,
)


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def compilations():
    return np.array([training.train_teacher._cache_size(), training.distil._cache_size()])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    training.train_teacher.clear_cache()  # Another file's tests may have trained one.
    workdir, printed, before = tmp_path_factory.mktemp("toy"), io.StringIO(), compilations()
    with contextlib.redirect_stdout(printed):
        assert main([f"--workdir={workdir}"], SMALL) == 0
    return {
        "workdir": workdir,
        "printed": printed.getvalue(),
        "summary": strict((workdir / "results.json").read_text()),
        "compilations": compilations() - before,
    }


def test_teachers_and_one_student_reach_both_targets(finished):
    # Each task starts 5 from its target.
    assert np.max(finished["summary"]["teacher_distance"]) < 0.3
    assert np.max(finished["summary"]["students"][0]["distance"]) < 0.5


def test_gammas_seeds_and_tasks_share_one_compilation(finished):
    assert finished["compilations"].tolist() == [1, 1]


def test_the_summaries_follow_from_the_raw_numbers(finished):
    for student in finished["summary"]["students"]:
        variances = np.array(student["variance"])
        assert variances.shape == (2, 400)
        np.testing.assert_allclose(student["early_variance"], np.median(variances[:, :40], axis=1))
        np.testing.assert_allclose(student["late_variance"], np.median(variances[:, 360:], axis=1))
    for fit, bound in zip(finished["summary"]["growth"], ("O(T^2)", "O(T^4)"), strict=True):
        slopes, _ = np.polyfit(np.log(SMALL.horizons), np.log(fit["variance"]).T, 1)
        np.testing.assert_allclose(fit["slope"], slopes)
        (line,) = (line for line in finished["printed"].splitlines() if bound in line)
        assert line.split()[:2] == [f"{fit['gamma']:g}", f"{np.median(slopes):.3g}"]


@pytest.mark.parametrize("name", ["variance.png", "states.png", "horizon.png"])
def test_a_figure_is_a_png_that_is_not_blank(finished, name):
    assert matplotlib.image.imread(finished["workdir"] / name).std() > 0.01


def test_numbers_of_a_diverged_run_become_null():
    text = report.as_json({"variance": np.array([[1.5, np.nan, np.inf]])})
    assert strict(text) == {"variance": [[1.5, None, None]]}


def test_a_bad_flag_exits_with_code_2(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["--gamma=1"])
    assert stopped.value.code == 2
    assert "--gamma" in capsys.readouterr().err


def test_an_unusable_workdir_is_refused_before_any_training(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main([f"--workdir={tmp_path}/file/toy"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: Cannot use")


def test_a_file_that_cannot_be_written_is_named(tmp_path, capsys):
    (tmp_path / "results.json").mkdir()
    assert main([f"--workdir={tmp_path}"], SMALL) == 2
    assert f"error: Cannot write {tmp_path}/results.json:" in capsys.readouterr().err
