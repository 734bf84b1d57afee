"""Which images a round trains on."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils.data import Sampler

from scl_hf.core.randomness import fold, uniform
from scl_hf.errors import InputError
from scl_hf.tasks.tcssl.arguments import TCSSLTrainingArguments
from scl_hf.tasks.tcssl.tracker import TimeConsistencyTracker

SMALLEST_ROUND = 2048


class TimeConsistencySampler(Sampler[tuple[int, int]]):
    """Yields a labelled and a selected image in turn, each as its index and the key that fixes its views.

    The labelled images have the first indices. Rounds are equally long, and repeat either kind as needed.
    All draws follow from the seed, the round and the tracker, so ranks agree without talking.
    """

    def __init__(self, labels: Sequence[int], unlabelled: int, args: TCSSLTrainingArguments) -> None:
        self.labelled, self.unlabelled, self.args = len(labels), unlabelled, args
        self.shares = torch.tensor(labels).bincount() / len(labels)
        step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        self.steps = math.ceil((args.round_size or max(2 * unlabelled, len(labels), SMALLEST_ROUND)) / step)
        self.rounds = math.ceil(args.max_steps / self.steps if args.max_steps > 0 else args.num_train_epochs)
        if self.rounds <= args.warm_rounds and args.objective is None:
            raise InputError(
                f"The run has {self.rounds} rounds of {self.steps} steps, so none is left after {args.warm_rounds} "
                "warm ones. Lower warm_rounds or round_size, or train for longer."
            )
        self.size, self.round, self.selected = self.steps * step, 0, torch.zeros(0, dtype=torch.long)

    def wanted(self, number: int) -> int:
        """k in the round `number`, counted from 0."""
        args = self.args
        if number < args.warm_rounds or args.objective == "supervised":
            return 0
        progress = (number - args.warm_rounds) / max(1, self.rounds - 1 - args.warm_rounds)
        return math.ceil(self.unlabelled * args.first_share * (args.last_share / args.first_share) ** progress)

    def select(self, number: int, tracker: TimeConsistencyTracker) -> None:
        """Begin the round `number`."""
        args, confidence = self.args, tracker.confidence
        gumbel = -(-uniform(fold(torch.tensor([args.seed]), number), [self.unlabelled])[0].log()).log()
        if args.selection == "uniform":
            scores = gumbel
        else:
            only_the_probe = args.linear_probe and tracker.updates == 1  # nothing to compare its predictions with
            scores = confidence.log() if args.selection == "confidence" or only_the_probe else tracker.consistency
            # With Gumbel noise the top k are a sample without replacement. A trace of it breaks ties.
            scores = scores + gumbel * (1 if args.sample_selection else 1e-9)
        (eligible,) = ((confidence <= args.max_confidence) | (tracker.updates == 0)).nonzero(as_tuple=True)
        ranked, wanted = eligible[scores[eligible].argsort(descending=True, stable=True)], self.wanted(number)
        if args.balance_classes and tracker.updates:
            classes, order = tracker.log_probabilities.argmax(1)[ranked].sort(stable=True)
            places = torch.arange(len(classes)) - torch.searchsorted(classes, classes)  # within each class
            quotas = pad(wanted * self.shares, (0, tracker.log_probabilities.shape[1] - len(self.shares)))
            ranked = ranked[order][places < quotas[classes]]
        else:
            ranked = ranked[:wanted]
        self.round, self.selected = number, ranked.sort().values

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[tuple[int, int]]:
        random = np.random.default_rng([self.args.seed, self.round])

        def shuffled_repeats(indices: np.ndarray, count: int) -> np.ndarray:
            return random.permuted(np.tile(indices, (-(-count // len(indices)), 1)), axis=1).ravel()[:count]

        indices = shuffled_repeats(np.arange(self.labelled), self.size)
        if len(self.selected):
            chosen = shuffled_repeats(self.labelled + self.selected.numpy(), self.size // 2)
            indices = np.stack([indices[: self.size // 2], chosen], axis=1).ravel()
        return zip(indices.tolist(), random.integers(2**62, size=self.size).tolist(), strict=True)
