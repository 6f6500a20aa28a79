import pytest
from harness import User


@pytest.fixture
def user(tmp_path):
    """Someone with a project folder and a Phalanx home. Every test also shows that it left no process behind."""
    person = User(tmp_path)
    yield person
    person.finish()


def pytest_runtest_setup(item):
    from harness import why_not_privileged

    if item.get_closest_marker("root") and (reason := why_not_privileged()):
        pytest.skip(reason)
