import pytest

from lit_dlm import Autoregressive
from tests.tiny import tiny


@pytest.fixture(scope="session")
def mteb(tmp_path_factory):
    """Imported here, as that takes seconds, and makes mteb's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MTEB_CACHE", str(tmp_path_factory.mktemp("mteb")))
        return pytest.importorskip("mteb")


@pytest.fixture(autouse=True)
def workspace(mteb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # No test may reach the Hub, whatever the code under test does.
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def model():
    return tiny(Autoregressive)
