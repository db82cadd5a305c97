import pytest
from emulator import build_emulator


@pytest.fixture(scope="session")
def plain_program(tmp_path_factory):
    """The emulator with no sanitizer, for tests that give it much to do."""
    return build_emulator("none", tmp_path_factory.mktemp("plain"))
