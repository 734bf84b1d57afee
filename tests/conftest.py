import logging
import os
import tempfile
import threading

_CACHE = tempfile.TemporaryDirectory(prefix="scl-tests-")
os.environ["HF_DATASETS_CACHE"] = _CACHE.name  # before `datasets` is imported
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from threads, and test processes share the cores

import pytest  # noqa: E402
import yaml  # noqa: E402
from hypothesis import settings  # noqa: E402

from tests import tiny  # noqa: E402
from tests.hub import TOKEN, Hub  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def default_logging():
    """A command that ran before has set a level and a handler."""
    logger = logging.getLogger("scl_hf")
    logger.setLevel(logging.NOTSET)
    logger.handlers = []


@pytest.fixture(scope="session")
def backbone_folder(tmp_path_factory):
    return tiny.save_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def scl_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scl")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def recipe(tmp_path, backbone_folder):
    """The path of a four-step recipe that writes to `tmp_path / "out"`."""
    values = {
        "model_name_or_path": backbone_folder,
        "dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows(23)),
        "output_dir": str(tmp_path / "out"),
        "eval_size": 7,
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "head_learning_rate": 0.01,
        "logging_steps": 1,
        "bf16": False,
        "disable_tqdm": True,
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(values))
    return str(tmp_path / "recipe.yaml")


@pytest.fixture
def hub(tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        ours = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_XET": "1"}
        server.environment = inherited | ours | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        yield server
        server.shutdown()


@pytest.fixture
def connected_hub(hub, monkeypatch):
    """The stand-in, with this process's client pointed at it and logged in."""
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    downloads = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", downloads)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return hub
