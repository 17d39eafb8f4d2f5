import pytest


def pytest_addoption(parser):
    parser.addoption("--all-node-tests", action="store_true", help="run all of ONNX's node tests")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """No test, nor any process that it starts, touches the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELAX_ONNX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
