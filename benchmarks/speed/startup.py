"""Each command from launch to exit on the least possible work, beside importing transformers' `Trainer`."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.measuring import Finding, Target, in_turns, show
from benchmarks.speed.inputs import located

BASELINE = "from transformers import Trainer"
ONE_STEP = ["--max_steps=1", "--eval_strategy=no", "--load_best_model_at_end=false", "--overwrite_output_dir"]
SYSTEMS = ["--train_systems=4", "--validation_systems=4", "--test_systems=4"]


def run(options: argparse.Namespace) -> Iterator[Finding]:
    model, folder = located("tiny", options.data_dir, options.scratch), options.scratch
    (folder / "two.csv").write_text("x,y,z,vx,vy,vz,charge\n0,0,0,1,0,0,1\n1,1,1,0,1,0,-1\n")
    text = [f"--model_name_or_path={model}", "--sample_prompts=[]", "--eval_on_start=false", "--eval_size=1"]
    commands = {
        "scl --help": ["--help"],
        "scl train": ["train", "quickstart", *text, *ONE_STEP, "--train_drafter=false", "--output_dir=text"],
        "scl train, N-body": ["train", "nbody", *SYSTEMS, *ONE_STEP, "--output_dir=particles"],
        "scl generate": ["generate", "text", "--prompt=Hello", "--max_new_tokens=1"],
        "scl export": ["export", "text", "out"],
        "scl predict": ["predict", "particles", "two.csv"],
        "scl evaluate, N-body": ["evaluate", "particles", "--output_dir=out"],
        "scl report": ["report", "particles", "--limit=0", "--output_dir=out"],
    }
    if options.data_dir:
        mmlu = ["--tasks=scl_mmlu_anatomy", "--limit=1", f"--data_dir={options.data_dir}"]
        commands["scl evaluate"] = ["evaluate", "text", *mmlu, "--output_dir=out"]

    def launch(*words: str) -> None:
        shutil.rmtree(folder / "out", ignore_errors=True)
        if (done := subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)).returncode:
            raise RuntimeError(done.stderr)

    actions = {name: partial(launch, "-m", "scl_hf", *words) for name, words in commands.items()}
    times = in_turns({BASELINE: partial(launch, "-c", BASELINE)} | actions, options.steps)
    more = {name: value - times[BASELINE] for name, value in times.items()}
    show("From launch to exit", ("", "seconds", "more"), [(x, f"{times[x]:.2f}", f"{more[x]:+.2f}") for x in times])
    for name in commands:
        yield Target("each command's start-up", "seconds more than importing Trainer", most=1), more[name]
