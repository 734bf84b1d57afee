"""The CamVid study: SCL and its supervised control on the test split. `--speed` times their steps instead."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from benchmarks.arms import SUPERVISED, Arm, core_minutes, scores, spread, study_parser, train
from benchmarks.measuring import in_turns
from scl_hf import SCLForSemanticSegmentation, SCLTrainer
from scl_hf.tasks.segmentation.data import PairOptions, pair_splits
from scl_hf.tasks.segmentation.plot import draw_overlays
from scl_hf.text import table
from scl_hf.training.allocator import reusing_memory
from scl_hf.training.recipe import load_recipe

DATA = f"{os.environ['SCL_DATA_DIR']}/segmentation/camvid"
WORDS = [f"--dataset_name={DATA}"]
ARMS = {"supervised": Arm("camvid", [*WORDS, SUPERVISED], 2), "scl": Arm("camvid", WORDS, 2)}
REPEATS = 12


def tested(folder: Path) -> dict[str, dict[str, float]]:
    return scores(folder, "test", "--denoising_steps", "1", "5")


def step_of(objective: str, folder: Path) -> Callable[[], None]:
    recipe = load_recipe("camvid", [*WORDS, f"--objective={objective}", f"--output_dir={folder}"])
    setup = recipe.task.build(recipe.options, recipe.args)
    pairs = setup.train_dataset
    trainer = SCLTrainer(setup.load_model(), recipe.args, train_dataset=pairs)
    model, optimizer = trainer.accelerator.prepare(trainer.model.train(), trainer.create_optimizer())
    batches = iter(trainer.get_train_dataloader())

    def step() -> None:
        trainer.compute_loss(model, next(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def speed(folder: Path) -> None:
    model = SCLForSemanticSegmentation.from_pretrained(folder / "scl-0")
    image, *_ = pair_splits(PairOptions(dataset_name=DATA)).load("validation").open(0)
    with reusing_memory(torch.device("cpu")):
        control, ours = in_turns({name: step_of(name, folder) for name in ARMS}, REPEATS).values()
    one, five = in_turns({str(n): partial(model.segment, image, n) for n in (1, 5)}, REPEATS).values()
    print(f"A training step: {ours:.3f} s with SCL, {control:.3f} s without; {ours / control:.2f} times.")
    print(f"A prediction: {five:.3f} s in five steps, {one:.3f} s in one; {five / one:.2f} times.")


def draw(runs: dict[str, list[Path]], path: Path) -> None:
    """Predictions only: CamVid's images and masks are not ours to ship."""
    image, *_ = pair_splits(PairOptions(dataset_name=DATA)).load("test").open(0)
    control, model = (SCLForSemanticSegmentation.from_pretrained(runs[name][0]) for name in ARMS)
    masks = {"supervised": control.segment(image)}
    masks |= {"SCL, 1 step": model.segment(image, 1), "SCL, 5 steps": model.segment(image, 5)}
    draw_overlays(Image.new("RGB", image.size, "white"), masks, model.config.classes).savefig(path, dpi=90)


def main() -> None:
    parser = study_parser(__doc__, "camvid")
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    if options.speed:
        return speed(options.output_dir)
    runs = train(ARMS, options, then=tested)
    tables = {name: list(map(tested, folders)) for name, folders in runs.items()}
    columns = [(name, steps) for name, seeds in tables.items() for steps in seeds[0]["miou"]]
    rows = [
        (metric, *(spread([seed[metric][steps] for seed in tables[name]], 1, 100) for name, steps in columns))
        for metric in tables["scl"][0]
        if metric != "loss"
    ]
    print(table(("%", *(f"{name}, {steps}" for name, steps in columns)), rows))
    print({name: f"{len(folders)} seeds of {core_minutes(folders)} core-minutes" for name, folders in runs.items()})
    draw(runs, options.output_dir / "camvid.png")


if __name__ == "__main__":
    main()
