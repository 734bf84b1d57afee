import os

import pytest

from tests.lm.evaluation import exams


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    return exams.write_all(tmp_path_factory.mktemp("exams"))


@pytest.fixture
def evaluate(data_dir, tmp_path):
    """Evaluate a model on the small files, and return its results."""
    from scl_hf.lm.evaluation.evaluator import Evaluator
    from scl_hf.lm.evaluation.options import EvaluationOptions

    def evaluate(model, *tasks, **options):
        defaults = {"data_dir": data_dir, "include_path": f"{data_dir}/tasks", "output_dir": str(tmp_path / "scores")}
        options = EvaluationOptions(tasks=tasks, **defaults | {"dtype": "float32"} | options)
        return list(Evaluator(str(model), options).run())

    return evaluate


@pytest.fixture
def real_data():
    return os.environ.get("SCL_DATA_DIR") or pytest.skip("SCL_DATA_DIR is not set")
