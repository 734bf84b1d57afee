"""Evaluating one model from start to finish."""

import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from scl_hf.errors import InputError, require

try:
    import lm_eval
except ImportError:
    require("lm_eval", "eval")
    raise

from scl_hf.compat.lm_eval_output import quiet_lm_eval
from scl_hf.lm.evaluation.catalog import load_tasks, seed_as_stock, shown_name
from scl_hf.lm.evaluation.collection import collect
from scl_hf.lm.evaluation.identity import model_hash
from scl_hf.lm.evaluation.models import open_model
from scl_hf.lm.evaluation.options import EvaluationOptions
from scl_hf.lm.evaluation.ranks import CachedRank, join_processes
from scl_hf.report.results import Provenance, Result, make_output_dir, weight_files_hash
from scl_hf.training.checkpoints import locate
from scl_hf.training.paths import without_home

logger = logging.getLogger(__name__)


class Evaluator:
    """Creating one checks the tasks and their data, and then loads the model. `run` does the long work."""

    def __init__(self, model: str, options: EvaluationOptions) -> None:
        name, self.options, self.processes = locate(model), options, join_processes()
        with quiet_lm_eval():
            self.tasks = load_tasks(options)
            self._check_shares()
            self.lm = open_model(name, options, self.processes.device)
        steps = getattr(self.lm, "denoising_steps", 1)
        self.provenance = Provenance(
            model=without_home(name),
            model_hash=model_hash(self.lm.model, self.lm.tokenizer, steps),
            weight_files_hash=weight_files_hash(Path(name)) if self.processes.is_main_process else None,
            denoising_steps=steps,
            dtype=str(self.lm.model.dtype).removeprefix("torch."),
        )
        self.output_dir = make_output_dir(name, options.output_dir)
        (self.output_dir / "cache").mkdir(exist_ok=True)

    def _check_shares(self) -> None:
        ranks = self.processes.num_processes
        for name, task in (item for loaded in self.tasks.values() for item in loaded["tasks"].items()):
            if ranks > 1 and min(len(task.eval_docs), self.options.limit or ranks) < ranks:
                raise InputError(f"{name} has fewer questions than the {ranks} processes. Raise --limit, or use fewer.")

    def run(self) -> Iterator[Result]:
        """Yield each result once it is saved. Only the main process gets any."""
        cache = CachedRank(self.lm, self.provenance.model_hash, self.output_dir / "cache", self.processes)
        with closing(cache):
            for name, loaded in self.tasks.items():
                logger.info("Evaluating %s", shown_name(name))
                seed_as_stock()
                with quiet_lm_eval():
                    output = lm_eval.evaluate(
                        lm=cache,
                        task_dict=loaded,
                        limit=self.options.limit,
                        bootstrap_iters=0,
                        confirm_run_unsafe_code=self.options.confirm_run_unsafe_code,
                    )
                if output is not None:
                    for result in collect(name, loaded["tasks"], output, self.provenance, self.options.limit):
                        result.save(self.output_dir)
                        yield result
