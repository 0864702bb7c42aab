"""The package trains when it is installed away from its checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]


def assert_trains(command, pair, folder, **options):
    arguments = [*command, "--config=configs/math.py:cpu", *pair.flags({"log.tensorboard": True})]
    subprocess.run(arguments, cwd=folder, check=True, **options)
    assert len(tiny.read_jsonl(folder / "runs/math-cpu/metrics.jsonl")) == 2
    assert (folder / "runs/math-cpu/export/model.safetensors").exists()


@pytest.mark.slow
def test_the_wheel_holds_all_that_training_needs(pair, tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if "dist-info" not in path.name] == ["opd_jax"]
    # `python -c` looks in the current folder first, so this finds the wheel's copy.
    code = (
        "import sys; from opd_jax import main;"
        f"assert main.__file__.startswith({str(site)!r}); sys.exit(main.main())"
    )
    assert_trains([sys.executable, "-c", code], pair, site)


@pytest.mark.slow
def test_a_fresh_environment_trains_after_installing_from_git(pair, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    install = [tmp_path / "env/bin/pip", "install", "--quiet", f"git+{ROOT.as_uri()}"]
    subprocess.run(install, check=True)
    assert_trains([tmp_path / "env/bin/opd"], pair, tmp_path)
