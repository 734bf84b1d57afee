"""What the graph and image tasks have in common, through the commands."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from scl_hf import SCLForIndependentSet
from scl_hf.tasks.mis.scoring import as_graph
from scl_hf.training.recipe import load_recipe
from scl_hf.training.shipped import shipped_recipes
from tests import small, tiny
from tests.hub import TOKEN
from tests.small import scl

METRICS = {"nbody": "mse", "mis": "drop", "segmentation": "miou", "tcssl": "accuracy"}
WRITTEN = {
    "nbody": ["two.csv.predicted.csv"],
    "mis": ["ring.txt.set.txt"],
    "segmentation": ["photo.jpg.overlay.png", "photo.jpg.predicted.png"],
    "tcssl": ["predictions.csv"],
}


@pytest.fixture(scope="module", params=METRICS)
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    scl("train", small.recipe(request.param, folder), "--save_steps=3")
    return request.param, folder


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_evaluate_repeats_the_runs_own_validation_score_at_another_batch_size(run, tmp_path):
    task, folder = run
    words = ["--chains=1", "--denoising_steps=1", "--solver_seconds=0"] if task == "mis" else []
    table = small.scores(folder / "out", tmp_path, "--split=validation", "--batch_size=3", *words)
    found = table["miou"]["1 step"] if task == "segmentation" else next(iter(table.values()))[METRICS[task]]
    expected = small.results(folder / "out")[f"eval_{METRICS[task]}"] if task != "mis" else mean_drop(folder)
    assert found == pytest.approx(expected, abs=1e-4)


def mean_drop(folder):
    """A chain has other noise than the trainer's evaluation, so each validation graph is solved here, on its own."""
    recipe, model = load_recipe(str(folder / "recipe.yaml")), SCLForIndependentSet.from_pretrained(folder / "out")
    graphs = list(recipe.task.build(recipe.options, recipe.args).eval_dataset)
    sizes = [(len(model.solve(as_graph(graph), 1, chains=1)), graph["labels"].sum().item()) for graph in graphs]
    return sum((best - size) / best for size, best in sizes) / len(sizes)


def test_predict_writes_the_tasks_files(run, tmp_path):
    task, folder = run
    scl("predict", folder / "out", small.an_input(task, tmp_path), "--output_dir", tmp_path / "predicted")
    assert sorted(path.name for path in (tmp_path / "predicted").glob("[!.]*")) == WRITTEN[task]


@pytest.mark.slow
def test_a_report_compares_a_run_with_its_supervised_control(run, tmp_path):
    task, folder = run
    scl("train", folder / "recipe.yaml", "--objective=supervised", "--output_dir", tmp_path / "control")
    scl("report", tmp_path / "control", folder / "out", "--output_dir", tmp_path / "report")
    page = re.sub('src="[^"]*"', "", (tmp_path / "report/report.html").read_text())
    assert METRICS[task] in page
    assert "No held-out scores" not in page
    own = {"selection", "persistence"} if task == "tcssl" else {"hinted", "steps"}
    assert {path.stem for path in (tmp_path / "report").glob("*.png")} >= own | {"loss", "differences"}


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(run, tmp_path, workers):
    _, folder = run
    words = ["--resume_from_checkpoint", folder / "out/checkpoint-3", f"--dataloader_num_workers={workers}"]
    scl("train", folder / "recipe.yaml", "--output_dir", tmp_path, *words)
    torch.testing.assert_close(weights(tmp_path), weights(folder / "out"), rtol=0, atol=0)


def test_a_seed_fixes_a_new_models_run(run, tmp_path):
    _, folder = run
    torch.manual_seed(12345)
    scl("train", folder / "recipe.yaml", "--output_dir", tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(folder / "out"), rtol=0, atol=0)


def test_training_goes_on_from_a_trained_model_but_never_writes_over_it(run, tmp_path):
    _, folder = run
    shutil.copytree(folder / "out", tmp_path / "start")
    words = ["train", folder / "recipe.yaml", "--model_name_or_path", tmp_path / "start", "--learning_rate=0"]
    scl(*words, "--output_dir", tmp_path / "next")
    trained = {name: value for name, value in weights(folder / "out").items() if name.endswith("weight")}
    torch.testing.assert_close({name: weights(tmp_path / "next")[name] for name in trained}, trained)
    with pytest.raises(SystemExit, match="training starts from"):
        scl(*words, "--output_dir", tmp_path / "start", "--overwrite_output_dir")


def test_bf16_stays_near_float32(run, tmp_path):
    _, folder = run
    scl("train", folder / "recipe.yaml", "--output_dir", tmp_path, "--bf16", "--max_steps=3")
    first, expected = (tiny.logged(small.history(path), "loss")[0] for path in (tmp_path, folder / "out"))
    assert first == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
def test_the_cards_example_runs_on_a_pushed_model_in_a_new_process(run, hub, tmp_path):
    task, folder = run
    words = ["--output_dir", tmp_path / "out", "--push_to_hub", "--hub_model_id=owner/tuned", "--hub_token", TOKEN]
    tiny.python("-m", "scl_hf", "train", folder / "recipe.yaml", *words, env=hub.environment)
    (example,) = re.findall(r"```python\n(.*?)```", hub.repos["owner/tuned"]["README.md"].decode(), re.DOTALL)
    assert "scl_hf" not in example
    small.an_input(task, tmp_path)
    printed = tiny.python("-c", example, cwd=tmp_path, env=hub.environment)
    assert {"nbody": "tensor([[[", "mis": ", ", "segmentation": "{0: '0'", "tcssl": "'label': 'red'"}[task] in printed


@pytest.mark.parametrize(
    ("task", "module", "extra"),
    [("mis", "chszlablib", "graph"), ("segmentation", "timm", "vision"), ("tcssl", "torchvision", "vision")],
)
def test_a_task_names_its_missing_extra(task, module, extra, tmp_path, monkeypatch):
    recipe = small.recipe(task, tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=re.escape(f'pip install "scl-hf[{extra}]"')):
        scl("train", recipe, *["--reference_seconds=0.0123"] * (task == "mis"))


SHIPPED = {name: yaml.safe_load(path.read_text()).get("task") for name, path in shipped_recipes().items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, task in SHIPPED.items() if task not in (None, "drafter")])
def test_every_shipped_recipe_runs_with_little_data_and_few_steps(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = SHIPPED[name]
    kept = ("dataset_name", "pretrained", "train_sides", "test_sides", "crop_size", "labelled_samples", "round_size")
    kept += ("_systems", "_graphs", "_seconds")
    overrides = {key: value for key, value in small.keys(task, tmp_path).items() if key.endswith(kept)}
    overrides |= {"max_steps": 2, "per_device_train_batch_size": 2, "bf16": False}
    overrides |= {"dataloader_num_workers": 0, "dataloader_persistent_workers": False}
    overrides |= {
        "mis": {"hidden_size": 8, "train_graphs": 2, "validation_graphs": 1},
        "segmentation": {"unlabelled_index": 255},
        "tcssl": {"round_size": 2, "warm_rounds": 1},
    }.get(task, {})
    scl("train", name, *(f"--{key}={value}" for key, value in overrides.items()))
    assert json.loads(Path("runs", name, "trainer_state.json").read_text())["global_step"] == 2


@pytest.mark.parametrize("task", ["nbody", "segmentation", "tcssl"])
def test_copies_of_an_example_are_held_out_together(task, tmp_path):
    """Each of ten examples stands three times, and there is no validation split."""
    data, rows = tmp_path / "data", ["system,x,y,z,vx,vy,vz,charge,target_x,target_y,target_z"]
    for number in range(30):
        photo, mask = small.scene(number % 10)
        files = {"segmentation": {"images": photo, "masks": mask}, "tcssl": {"ab"[number % 2]: photo}}.get(task, {})
        for folder, image in files.items():
            (data / folder).mkdir(parents=True, exist_ok=True)
            image.save(data / folder / f"{number}.png")
        rows.append(f"{number}" + f",{number % 10}" * 10)
    if task == "nbody":
        (data := tmp_path / "rows.csv").write_text("\n".join(rows))
    words = [f"--dataset_name={data}", "--eval_size=0.2", "--objective=supervised"]
    recipe = load_recipe({"tcssl": "tcssl-cifar10-cpu"}.get(task, task), words)
    recipe.options.labelled_samples = None
    setup = recipe.task.build(recipe.options, recipe.args)
    sides = setup.train_dataset, setup.eval_dataset
    train, held_out = (set(side.hashes()) for side in sides)
    assert (*map(len, sides), len(train), len(held_out), train & held_out) == (24, 6, 8, 2, set())


@pytest.mark.parametrize("recipe", ["nbody", "mis-rb", "camvid", "tcssl-cifar10"])
def test_a_key_of_the_language_model_is_refused(recipe):
    with pytest.raises(SystemExit, match="packing is not a recipe key"):
        scl("train", recipe, "--packing")
    with pytest.raises(SystemExit, match="neftune_noise_alpha cannot be used here"):
        scl("train", recipe, "--neftune_noise_alpha=5", "--dataset_name=data")


@pytest.mark.parametrize("task", ["nbody", "tcssl"])
def test_the_recipe_that_a_run_of_format_1_stored_still_loads(task):
    recipe = load_recipe(str(Path(__file__).with_name("stored") / "format-1/recipes" / f"{task}.yaml"))
    assert (recipe.run.task, recipe.args.max_steps) == (task, 7)
