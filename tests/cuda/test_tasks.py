import json

import pytest

from tests import small


@pytest.mark.slow
@pytest.mark.parametrize("task", ["nbody", "mis", "segmentation", "tcssl"])
def test_each_task_trains_and_scores_on_the_gpu(cuda, tmp_path, task):
    if task == "mis":
        pytest.importorskip("chszlablib")
    recipe = small.recipe(task, tmp_path)
    with cuda:
        small.scl("train", recipe, "--bf16=false", "--use_cpu=false")
    assert small.results(tmp_path / "out")["eval_loss"] > 0
    assert not cuda.fake or cuda.fake.launches


@pytest.mark.slow
def test_a_language_model_and_its_drafter_train_in_bf16_on_the_gpu(cuda, recipe, tmp_path):
    stage = {"max_steps": 2, "max_new_tokens": 4, "max_examples": 4, "max_eval_prompts": 2}
    words = ["--max_steps=1", "--eval_size=4", "--bf16", "--activation_checkpointing", "--train_drafter"]
    with cuda:
        small.scl("train", recipe, *words, "--drafter_kwargs", json.dumps(stage))
    assert small.results(tmp_path / "out")["eval_loss"] > 0
    assert small.results(tmp_path / "out/drafter")["eval_tokens_per_pass"] >= 1
