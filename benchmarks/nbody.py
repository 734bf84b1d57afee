"""The N-body study: the paper's Tables 2 and 3 under its protocol, then our own recipes, each beside its control."""

from pathlib import Path

import numpy as np

from benchmarks.arms import SUPERVISED, Arm, core_minutes, scores, spread, study_parser, train
from scl_hf import SCLForNBody
from scl_hf.tasks.nbody.data import ParticleOptions, load_systems
from scl_hf.tasks.nbody.plot import MOST_SYSTEMS, draw_systems
from scl_hf.tasks.nbody.prediction import predict_positions
from scl_hf.tasks.nbody.simulator import INPUT_STEP, TARGET_STEP, advance, initial_state
from scl_hf.text import table

PAPER = "nbody-gcn-paper"
PAIRS = {
    "gcn": Arm(PAPER, seeds=3),
    "gat": Arm(PAPER, ["--network=gat"]),
    "ggnn": Arm(PAPER, ["--network=ggnn"]),
    "gcn-augmented": Arm("nbody-gcn-augmented", seeds=2),
    "equivariant": Arm("nbody", seeds=3),
}
ARMS = {
    **{f"{name}-supervised": arm._replace(words=[*arm.words, SUPERVISED]) for name, arm in PAIRS.items()},
    **{f"{name}-scl": arm for name, arm in PAIRS.items()},
    "gcn-label-term-only": Arm(PAPER, ["--consistency_weight=0"]),
    "gcn-consistency-term-only": Arm(PAPER, ["--label_weight=0"]),
}


def draw_trajectories(folder: Path, path: Path) -> None:
    positions, velocities, charges = initial_state("test", MOST_SYSTEMS, 5)
    states = [advance(positions, velocities, charges, INPUT_STEP)]
    for _ in range(100):
        states.append(advance(*states[-1], charges, (TARGET_STEP - INPUT_STEP) // 100))
    (systems,) = load_systems(ParticleOptions(), "test", limit=MOST_SYSTEMS)
    predictions = predict_positions(SCLForNBody.from_pretrained(folder), systems).split(5)
    draw_systems(list(systems), predictions, np.stack([x for x, _ in states], axis=1)).savefig(path, dpi=90)


def main() -> None:
    options = study_parser(__doc__, "nbody").parse_args()
    runs, rows = train(ARMS, options), []
    for name, folders in sorted(runs.items()):
        tables = [scores(folder, "test", "--denoising_steps", "1", "5") for folder in folders]
        cells = [
            spread([each[steps][metric] for each in tables], 5) if steps in tables[0] else ""
            for steps, metric in (("1 step", "mse"), ("1 step", "mae"), ("5 steps", "mse"))
        ]
        rows.append((name, len(folders), *cells, core_minutes(folders)))
    print(table(("run", "seeds", "MSE", "MAE", "MSE, 5 steps", "core-minutes"), rows))
    draw_trajectories(runs["equivariant-scl"][0], options.output_dir / "nbody-trajectories.png")


if __name__ == "__main__":
    main()
