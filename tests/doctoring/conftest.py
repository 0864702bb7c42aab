import pytest

from tests.doctoring.patients import Ward


@pytest.fixture(scope="session")
def ward(tmp_path_factory):
    return Ward(tmp_path_factory.mktemp("ward"))
