"""One rank of `test_output_folder.py`: a refusal, an interruption and a rerun, in one launch."""

import sys
from pathlib import Path

import pytest

from tests.folders import interrupt
from tests.small import scl

recipe, taken = sys.argv[1], Path(sys.argv[2])
with pytest.raises(SystemExit, match=r"tokenizer\.json was not written by scl-hf"):
    scl("train", recipe, "--output_dir", taken)
words = ["train", recipe, "--save_steps=1", "--save_total_limit=1", "--use_peft"]
words += ["--eval_strategy=steps", "--eval_steps=1", "--load_best_model_at_end"]
interrupt(2, *words)
scl(*words)
