import sys

import pytest

from tests.launch.sandbox import Sandbox


@pytest.fixture
def box(tmp_path):
    if sys.platform != "linux":
        pytest.skip("the stand-in hosts need Linux's setsid and flock")
    sandbox = Sandbox(tmp_path)
    yield sandbox
    sandbox.close()
