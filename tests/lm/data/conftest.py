import os
from pathlib import Path

import pytest

from tests.data.conftest import cache  # noqa: F401
from tests.lm.data import reading


@pytest.fixture
def tokenizer():
    return reading.byte_pair_tokenizer()


@pytest.fixture
def instruct_folder():
    if "SCL_DATA_DIR" not in os.environ:
        pytest.skip("SCL_DATA_DIR is not set")
    return Path(os.environ["SCL_DATA_DIR"], "instruct")
