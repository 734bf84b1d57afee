from itertools import chain

import pytest
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from scl_hf.training.dealing import deal


def by_size(indices, size):
    """An example costs its index."""
    batches = [sorted(indices)[start : start + size] for start in range(0, len(indices), size)]
    return [(sum(batch), batch) for batch in batches]


def loaders(count, ranks, size, drop_last=False, **options):
    return [
        prepare_data_loader(
            DataLoader(range(count), size, shuffle=True, drop_last=drop_last, collate_fn=list),
            **{"num_processes": ranks, "process_index": rank, "use_seedable_sampler": True, "data_seed": 3, **options},
        )
        for rank in range(ranks)
    ]


def steps(ranks, accumulation):
    rounds = list(zip(*ranks, strict=True))
    return [sorted(chain(*chain(*rounds[n : n + accumulation]))) for n in range(0, len(rounds), accumulation)]


@given(st.integers(1, 60), st.integers(2, 4), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_each_step_of_each_epoch_has_the_examples_that_accelerate_gives_it(count, ranks, size, accumulation, drop_last):
    stock, ours = loaders(count, ranks, size, drop_last), loaders(count, ranks, size, drop_last)
    assert all(deal(loader, accumulation, by_size) is not None for loader in ours)
    for epoch in (0, 5):
        for loader in stock + ours:
            loader.set_epoch(epoch)
        assert steps(ours, accumulation) == steps(stock, accumulation)
    assert len(ours[0]) == len(stock[0])
    assert all(len(batch) == size for loader in ours for batch in loader)


def test_a_resumed_epoch_goes_on_with_the_same_batches_and_balances_none_that_it_skips():
    (whole, _), (resumed, _), calls = loaders(40, 2, 2), loaders(40, 2, 2), []
    deal(whole, 2, by_size)
    deal(resumed, 2, lambda *args: calls.append(args) or by_size(*args)).skipped = 6
    assert list(skip_first_batches(resumed, 6)) == list(whole)[6:]
    assert len(calls) == 2


def test_single_examples_run_beside_their_like_and_the_ranks_totals_are_even():
    ranks = loaders(8, 2, 1)
    for loader in ranks:
        deal(loader, 4, by_size)
    first, second = (list(chain(*loader)) for loader in ranks)
    assert [abs(a - b) for a, b in zip(first, second, strict=True)] == [1] * 4
    assert sum(first) == sum(second)


@pytest.mark.parametrize("options", [{"split_batches": True}, {"even_batches": False}])
def test_other_ways_to_share_batches_are_left_alone(options):
    assert deal(loaders(9, 2, 2, **options)[0], 1, by_size) is None
