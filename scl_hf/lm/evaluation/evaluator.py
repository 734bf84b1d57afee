"""Evaluating one model from start to finish."""

import logging
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch

from scl_hf.errors import InputError, require

try:
    import lm_eval
except ImportError:
    require("lm_eval", "eval")
    raise

from scl_hf.compat.lm_eval_output import quiet_lm_eval
from scl_hf.lm.evaluation.catalog import load_tasks, seed_as_stock, shown_name
from scl_hf.lm.evaluation.collection import collect
from scl_hf.lm.evaluation.harness import SharingLM
from scl_hf.lm.evaluation.identity import model_hash, provenance
from scl_hf.lm.evaluation.options import EvaluationOptions
from scl_hf.lm.evaluation.processes import join_processes
from scl_hf.lm.evaluation.ranks import CachedRank
from scl_hf.lm.inference import denoising_steps, load_for_inference
from scl_hf.report.results import Result, make_output_dir
from scl_hf.training.checkpoints import locate
from scl_hf.training.hardware import has_fast_bf16

logger = logging.getLogger(__name__)

BATCH_SIZE = 16


def _load(name: str, options: EvaluationOptions, device: torch.device) -> tuple[Any, Any]:
    """A CPU that multiplies bf16 in hardware runs a bf16 checkpoint as it is, as lm-eval does. None is rounded."""
    if options.dtype is None and device.type == "cpu" and has_fast_bf16(device):
        stored = load_for_inference(name, "auto", device)[0].dtype  # cheap, since weights are mapped and not read
        return load_for_inference(name, "bfloat16" if stored == torch.bfloat16 else "float32", device)
    return load_for_inference(name, options.dtype_on(device), device)


class Evaluator:
    """Creating one checks the tasks and their data, and then loads the model. `run` does the long work."""

    def __init__(self, model: str, options: EvaluationOptions) -> None:
        name, self.options, self.processes = locate(model), options, join_processes()
        with quiet_lm_eval():
            self.tasks = load_tasks(options)
            self._check_questions_per_process()
            network, tokenizer = _load(name, options, self.processes.device)
            steps = denoising_steps(network, options.denoising_steps)
            self.lm = SharingLM(network, tokenizer, options.batch_size or BATCH_SIZE, steps)
        if options.apply_chat_template and not tokenizer.chat_template:
            raise InputError(f"{model} has no chat template. Leave out --apply_chat_template.")
        self.provenance = provenance(
            name, network, model_hash(network, tokenizer, steps, options.apply_chat_template), steps
        )
        self.output_dir = make_output_dir(name, options.output_dir)
        (self.output_dir / "cache").mkdir(exist_ok=True)

    def _check_questions_per_process(self) -> None:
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
                        apply_chat_template=self.options.apply_chat_template,
                        fewshot_as_multiturn=self.options.apply_chat_template,
                        confirm_run_unsafe_code=self.options.confirm_run_unsafe_code,
                    )
                if output is not None:
                    for result in collect(name, loaded["tasks"], output, self.provenance, self.options):
                        result.save(self.output_dir)
                        yield result
