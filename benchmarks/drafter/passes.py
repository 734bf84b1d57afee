"""Tokens a pass for each way of drafting, counted along the model's stored answers."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from statistics import mean
from typing import Any

from benchmarks.drafter import dflash
from benchmarks.drafter.cases import Case, clock
from benchmarks.measuring import DEVICE, Finding, Target, show
from scl_hf import Drafter
from scl_hf.drafter.replay import answer_length, drafter_passes, lookup_passes
from scl_hf.drafter.teacher import Example, Teacher
from scl_hf.drafter.training import BlockTrainer
from scl_hf.lm.drafting.trainer import split_sources, training_examples
from scl_hf.training.model import SCLOutput

SCL, CONTROL, DFLASH = "SCL", "supervised control", "DFlash"
ARMS = {SCL: {}, "SCL without consistency": {"consistency_weight": 0.0}, CONTROL: {"objective": "supervised"}}
TREE, CHAIN, SAMPLED, BODY = "3 steps", "3 steps, one chain", "3 steps, at 0.7", "body alone"
COLUMNS = ("1 step", "2 steps", TREE, "4 steps", CHAIN, SAMPLED, BODY)


class Study:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.greedy, self.num_prompts = case.ended_answers()
        self.sampled, self.num_sampled = case.ended_answers(0.7)

    @cached_property
    def teacher(self) -> Teacher:
        return Teacher(self.case.loaded[0].backbone)

    @cached_property
    def examples(self) -> list[Example]:
        (model, tokenizer), args = self.case.loaded, self.case.arguments("scratch")
        sources, _ = split_sources(self.case.train_examples(), None, tokenizer, args)
        examples = training_examples(model, sources, args)
        for example in examples:  # the backbone's time counts for no arm
            self.teacher.recall(example)
        return examples

    def train(self, name: str, seed: int, body_only: bool = False, **keys: Any) -> tuple[Drafter, dict[str, float]]:
        def train() -> dict[str, float]:
            trainer = BlockTrainer(self.teacher, self.case.arguments(folder, seed=seed, **keys), self.examples)
            if body_only:
                trainer.model.forward = partial(self._dflash_forward, trainer.model)
            start = clock()
            steps = trainer.train().global_step
            seconds = clock() - start
            trainer.save_model()
            return {"steps": steps, "seconds": seconds}

        folder = f"{name.replace(' ', '-')}-{seed}"
        facts = self.case.stored(f"{folder}-training", train)
        return Drafter.from_pretrained(self.case.folder / folder).to(DEVICE), facts

    def _dflash_forward(self, drafter: Any, input_ids: Any, labels: Any, noise_keys: Any, loss_only: bool) -> SCLOutput:
        loss = dflash.loss(drafter, self.teacher, self.teacher.lesson(drafter.examples(input_ids, labels)), noise_keys)
        return SCLOutput(loss=loss, totals={"examples": labels.new_ones(len(labels))})

    def scores(self, arm: str, seed: int) -> dict[str, float]:
        if arm == DFLASH:
            trial = self.train("trial", 0, True, max_steps=self.case.options.trial_steps)[1]
            steps = self.train(SCL, seed)[1]["seconds"] / trial["seconds"] * trial["steps"]
            drafter, facts = self.train(arm, seed, True, max_steps=round(steps))
            count = partial(dflash.passes, drafter, self.teacher)
            ways = {TREE: partial(count, chain=False), CHAIN: partial(count, chain=True)}
        else:
            drafter, facts = self.train(arm, seed, **ARMS[arm])
            count = partial(drafter_passes, drafter, self.teacher)
            ways = {name: partial(count, steps=steps) for steps, name in enumerate(COLUMNS[:4], 1)}
            ways[CHAIN] = partial(count, steps=3, chain=True)
        if arm in (SCL, DFLASH):
            ways[BODY] = partial(dflash.passes, drafter, self.teacher, chain=True, stock=True)
        scores = {name: tokens_per_pass(self.greedy, way) for name, way in ways.items()}
        return facts | scores | {SAMPLED: tokens_per_pass(self.sampled, ways[TREE])}


def tokens_per_pass(examples: list[Example], count: Callable[[Sequence[Example]], list[int]]) -> float:
    passes = sum(sum(count(examples[start : start + 16])) for start in range(0, len(examples), 16))
    return sum(map(answer_length, examples)) / passes if passes else float("nan")


def run(case: Case) -> Iterator[Finding]:
    study, results = Study(case), {arm: list[dict[str, float]]() for arm in (SCL, CONTROL, DFLASH, *ARMS)}
    for seed in range(case.options.seeds):
        for arm, scores in results.items():
            scores.append(case.stored(f"{arm.replace(' ', '-')}-{seed}-passes", partial(study.scores, arm, seed)))
    lookups = [
        max(tokens_per_pass(answers, partial(lookup_passes, ngram=ngram)) for ngram in (1, 2, 3, 4, 6))
        for answers in (study.greedy, study.sampled)
    ]
    results["prompt lookup"] = [{CHAIN: lookups[0], SAMPLED: lookups[1]}]
    formats = dict.fromkeys(COLUMNS, ".2f") | {"steps": ".0f", "seconds": ".0f"}
    show(
        f"{case}: tokens a pass for each seed. Of {study.num_prompts} answers, {len(study.greedy)} greedy ones end, "
        f"and {len(study.sampled)} of {study.num_sampled} at temperature 0.7",
        ("drafter", *formats),
        [
            (
                arm,
                *(
                    ", ".join(f"{each[name]:{form}}" for each in seeds if name in each)
                    for name, form in formats.items()
                ),
            )
            for arm, seeds in results.items()
        ],
    )
    ours = mean(each[TREE] for each in results[SCL])
    for arm, column, what, least in (
        (DFLASH, CHAIN, "DFlash", 1.4),
        (DFLASH, TREE, "DFlash given a tree", 1.4),
        (CONTROL, TREE, "the control", 1.05),
    ):
        yield Target("tokens a pass", f"over {what}", least), ours / mean(each[column] for each in results[arm])
