"""The tracker, the sampler, the collator and the losses."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics import roc_auc_score
from transformers import ViTImageProcessor

from scl_hf import TCSSLDataCollator, TCSSLTrainingArguments, TimeConsistencySampler, TimeConsistencyTracker
from scl_hf.errors import InputError
from scl_hf.tasks.tcssl.losses import losses
from scl_hf.tasks.tcssl.quality import auroc, selection_quality
from scl_hf.tasks.tcssl.tracker import inconsistency
from scl_hf.tasks.tcssl.views import views


def arguments(**keys):
    return TCSSLTrainingArguments(**{"warm_rounds": 0, "bf16": False, "balance_classes": False} | keys)


def tracker_with(consistency, confidence):
    tracker = TimeConsistencyTracker(len(consistency), 0.3)
    tracker.update(torch.tensor([[p, 1 - p] for p in confidence]).log())
    tracker.consistency = torch.tensor(consistency)
    return tracker


def test_a_and_c_have_the_values_worked_out_by_hand():
    rounds = [torch.tensor([p]).log() for p in ([0.8, 0.2], [0.4, 0.6], [0.4, 0.6])]
    a = 0.8 * math.log(2) + 0.2 * math.log(1 / 3) + math.log(2)
    assert inconsistency(*rounds[:2]).item() == pytest.approx(a)
    tracker, seen = TimeConsistencyTracker(1, 0.25), []
    for logits in rounds:
        tracker.update(logits + 5)
        seen.append(tracker.consistency.item())
    assert seen == pytest.approx([0, -0.25 * a, -0.75 * 0.25 * a], abs=1e-6)


@given(st.integers(0, 999), st.integers(2, 6), st.floats(0.05, 1), st.sampled_from([1, 30]), st.sampled_from([1, 0.5]))
def test_c_follows_the_slides_formula(seed, classes, rate, scale, temperature):
    logits = scale * np.random.default_rng(seed).normal(size=(4, 5, classes))
    tracker, p, expected = (
        TimeConsistencyTracker(5, rate, temperature),
        softmax(logits / temperature, axis=2),
        np.zeros(5),
    )
    for t in range(4):
        tracker.update(torch.from_numpy(logits[t]))
        for x in range(5 if t else 0):
            y = p[t - 1, x].argmax()
            a = entropy(p[t - 1, x], p[t, x]) + abs(np.log(p[t - 1, x, y] / p[t, x, y]))
            expected[x] = rate * -a + (1 - rate) * expected[x]
    np.testing.assert_allclose(tracker.consistency, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("selection", "expected"), [("time_consistency", [1, 3]), ("confidence", [0, 4])])
def test_the_top_k_are_selected_but_not_the_near_certain(selection, expected):
    sampler = TimeConsistencySampler([0] * 2, 5, arguments(selection=selection, first_share=0.4, max_confidence=0.99))
    sampler.select(0, tracker_with([-3.0, -1, 0, -0.5, -2], [0.9, 0.6, 0.999, 0.7, 0.95]))
    assert sampler.selected.tolist() == expected


@pytest.mark.parametrize(
    ("keys", "expected"), [({"sample_selection": True}, [0.6, 0.3, 0.1]), ({"selection": "uniform"}, [1 / 3] * 3)]
)
def test_sampling_draws_in_proportion_to_exp_c_or_uniformly(keys, expected):
    sampler = TimeConsistencySampler([0] * 2, 3, arguments(first_share=0.3, last_share=0.3, **keys))
    tracker, counts = tracker_with(np.log([0.6, 0.3, 0.1]).tolist(), [0.6] * 3), Counter()
    for number in range(3000):
        sampler.select(number, tracker)
        counts.update(sampler.selected.tolist())
    assert [counts[index] / 3000 for index in range(3)] == pytest.approx(expected, abs=0.03)


def test_each_class_is_selected_in_its_share_of_the_labels():
    sampler = TimeConsistencySampler([0, 0, 1], 8, arguments(first_share=0.37, balance_classes=True))
    sampler.select(0, tracker_with([0.0, -1, -2, -3, -4, -5, -6, -7], [0.1, 0.2, 0.3, 0.4, 0.1, 0.9, 0.8, 0.7]))
    assert sampler.selected.tolist() == [0, 5, 6]


def test_k_is_zero_in_the_warm_rounds_and_then_grows_by_one_factor():
    sampler = TimeConsistencySampler(
        [0] * 2, 800, arguments(warm_rounds=2, num_train_epochs=6, first_share=0.125, last_share=1)
    )
    assert [sampler.wanted(number) for number in range(6)] == pytest.approx([0, 0, 100, 200, 400, 800], abs=1)


def test_a_round_repeats_the_labelled_images_to_match_the_selected():
    sampler = TimeConsistencySampler(
        [0] * 3, 12, arguments(round_size=24, per_device_train_batch_size=4, first_share=1)
    )
    sampler.select(0, tracker_with([0.0] * 12, [0.6] * 12))
    indices, keys = zip(*sampler, strict=True)
    assert (Counter(indices[::2]), sorted(indices[1::2])) == ({0: 4, 1: 4, 2: 4}, list(range(3, 15)))
    assert len(set(keys)) == 24


def test_a_million_images_are_tracked_in_linear_memory_and_selected_from():
    tracker, sampler = (
        TimeConsistencyTracker(10**6, 0.3),
        TimeConsistencySampler([0] * 10, 10**6, arguments(first_share=0.25)),
    )
    for _ in range(2):
        tracker.update(torch.randn(10**6, 4))
    sampler.select(0, tracker)
    assert sum(value.numel() for value in tracker.state_dict().values()) == 5 * 10**6 + 1
    assert tracker.consistency[sampler.selected].min() == tracker.consistency.sort().values[-250_000]


def test_the_losses_are_the_formulas_in_the_manual():
    random, args = np.random.default_rng(0), arguments(sharpening_temperature=0.5, contrastive_temperature=0.2)
    logits, teacher = random.normal(size=(4, 3)), random.normal(size=(2, 3))
    labels, partners, weights = [2, -100, 0, -100], [1, 2, 3, 1], [0.9, 0.6, 1.0, 0.7]
    q, p = softmax(teacher, axis=1), softmax(logits, axis=1)

    def mixed(guesses):
        own = [np.eye(3)[2], guesses[0], np.eye(3)[0], guesses[1]]
        return np.array([w * own[i] + (1 - w) * own[j] for i, (j, w) in enumerate(zip(partners, weights, strict=True))])

    entropies = -(mixed(q**2 / (q**2).sum(1, keepdims=True)) * np.log(p)).sum(1)
    cosines = np.corrcoef(logits[1::2], teacher)[:2, 2:]
    contrastive = -np.log(softmax(cosines / 0.2, axis=1).diagonal()).mean()
    expected = [entropies[::2].mean(), entropies[1::2].mean(), ((p - mixed(q)) ** 2).sum(1)[1::2].mean(), contrastive]
    found = losses(*map(torch.tensor, (logits, teacher, labels, partners, weights)), args)
    assert list(map(float, found)) == pytest.approx(expected, rel=1e-5)
    ablated = arguments(consistency_weight=0, contrastive_weight=0, pseudo_label_weight=2)
    assert float(found.total(ablated)) == pytest.approx(expected[0] + 2 * expected[1], rel=1e-5)


def test_the_collator_mixes_as_it_says_and_keeps_no_state():
    processor = ViTImageProcessor(size={"height": 8, "width": 8}, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    greys = torch.tensor([0, 51, 102, 255])
    examples = [
        {"image": np.full((3, 8, 8), grey, np.uint8), "label": [1, -100][n % 2], "key": n}
        for n, grey in enumerate(greys)
    ]
    collate = TCSSLDataCollator(processor, mixup_alpha=1, augmentation_strength=0)
    batch, values = collate(examples), 2 * greys / 255 - 1
    assert 0.5 <= batch["weights"].min() < 1
    expected = batch["weights"] * values + (1 - batch["weights"]) * values[batch["partners"]]
    torch.testing.assert_close(batch["pixel_values"].mean((1, 2, 3)), expected)
    torch.testing.assert_close(batch["teacher_pixel_values"].mean((1, 2, 3)), values[1::2])
    collate(examples[::-1])
    torch.testing.assert_close(collate(examples), batch)


@pytest.mark.parametrize("flip", [False, True])
def test_a_weak_view_is_a_shift_by_whole_pixels_and_perhaps_a_mirror_image(flip):
    image = torch.rand(3, 16, 16)
    padded = torch.from_numpy(np.pad(image, ((0, 0), (2, 2), (2, 2)), "symmetric"))
    shifts = torch.stack([padded[:, i : i + 16, j : j + 16] for i in range(5) for j in range(5)])
    seen = views(image.expand(40, -1, -1, -1), np.random.default_rng(0), 0, flip)
    errors = (seen[:, None] - torch.cat([shifts, shifts.flip(3)])).abs().amax((2, 3, 4)).min(1)
    assert errors.values.max() < 1e-4
    assert len(errors.indices.unique()) > 10
    assert (errors.indices >= 25).any() == flip


@given(st.integers(0, 999))
def test_auroc_is_scikit_learns_with_ties(seed):
    scores, right = torch.from_numpy(np.random.default_rng(seed).integers(5, size=20)), torch.arange(20) < 7
    assert auroc(scores, right) == pytest.approx(roc_auc_score(right, scores))


def test_precision_and_recall_count_only_images_whose_label_is_known():
    tracker, truth = tracker_with([0.0] * 6, [0.9] * 6), torch.tensor([0, 1, 0, 0, 0, -100])
    found = selection_quality(tracker, torch.tensor([0, 1, 5]), truth)
    assert found == {"pseudo_label_precision": 0.5, "pseudo_label_recall": 0.25}


@pytest.mark.parametrize(
    "keys",
    [{"per_device_train_batch_size": 3}, {"selection": "best"}, {"first_share": 0}, {"tracker_rate": 2}],
    ids=str,
)
def test_a_bad_argument_is_named(keys):
    with pytest.raises(InputError, match=next(iter(keys))):
        arguments(**keys)
