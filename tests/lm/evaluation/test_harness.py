"""Our lm-eval model against the stock one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from scl_hf import SCLForCausalLM
from scl_hf.lm.batching import MAX_TOKENS, similar_lengths
from scl_hf.lm.evaluation.harness import SharingLM
from tests import tiny
from tests.lm import architectures

SHOTS = "one: 1\ntwo: 2\nthree: 3\n"
PROMPTS = [SHOTS + text for text in ("a:", "seven:", "eleven hundred:", "x" * 30, "a:b")]
QUICK = ("llama", "gemma2")  # the second has a sliding window and soft caps


def requests(kind, arguments):
    return [Instance(kind, {}, each, 0, ("task", index, 1)) for index, each in enumerate(arguments)]


def generations(prompts=PROMPTS, **settings):
    return requests("generate_until", [(prompt, {"until": ["e"], "max_gen_toks": 4} | settings) for prompt in prompts])


def continuations():
    pairs = [(prompt, rest) for prompt in PROMPTS for rest in ("a", "b", " longer")]
    return requests("loglikelihood", [*pairs, (SHOTS, "a:b")])


def pair(architecture="llama", **overrides):
    plain = SCLForCausalLM.from_backbone(tiny.backbone(architecture, **overrides), objective="supervised")
    # Stock's logits cache reads the wrong position where requests of unequal length have the same input.
    stock = HFLM(tiny.backbone(architecture, **overrides), tokenizer=tiny.tokenizer(), logits_cache=False)
    return SharingLM(plain, tiny.tokenizer(), 16, 1), stock


def assert_same_answers(ours, stock):
    assert ours.generate_until(generations()) == stock.generate_until(generations())
    found, expected = (torch.tensor(lm.loglikelihood(continuations())) for lm in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "architecture", [pytest.param(a, marks=[] if a in QUICK else pytest.mark.slow) for a in tiny.DENSE]
)
def test_answers_and_log_likelihoods_equal_stock(architecture):
    assert_same_answers(*pair(architecture))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(architectures.ALL.keys() - set(tiny.DENSE)))
def test_any_backbone_equals_stock(name):
    ours = SharingLM(SCLForCausalLM.from_backbone(architectures.backbone(name)), tiny.tokenizer(), 16, 1)
    assert_same_answers(
        ours, HFLM(architectures.backbone(name), backend="causal", tokenizer=tiny.tokenizer(), logits_cache=False)
    )


@pytest.mark.parametrize("context", [12, 36])
def test_prompts_that_do_not_fit_are_cut_as_in_stock(context):
    ours, stock = pair(max_position_embeddings=context)
    assert_same_answers(ours, stock)
    texts = requests("loglikelihood_rolling", [(prompt,) for prompt in PROMPTS])
    assert ours.loglikelihood_rolling(texts) == pytest.approx(stock.loglikelihood_rolling(texts), rel=1e-5)


def test_beam_search_equals_stock():
    ours, stock = pair()
    assert ours.generate_until(generations(num_beams=2)) == stock.generate_until(generations(num_beams=2))


def test_the_prefix_runs_once_and_only_scored_positions_are_projected():
    ours, _ = pair()
    embedded, projected = [], []
    ours.model.get_input_embeddings().register_forward_hook(lambda _, x, y: embedded.append(x[0].numel()))
    ours.model.lm_head.register_forward_hook(lambda _, x, y: projected.append(y.shape[:-1].numel()))
    prompts = [f"{SHOTS}{letter}?" for letter in "abcdef"]
    ours.loglikelihood(requests("loglikelihood", [(prompt, option) for prompt in prompts for option in "AB"]))
    assert embedded == [1 + len(SHOTS), 6 * 2]
    assert projected == [1, 6]


def test_greedy_answers_run_the_prefix_once_and_no_padding():
    (ours, _), embedded = pair(), []
    ours.model.get_input_embeddings().register_forward_hook(lambda _, x, y: embedded.append(x[0].numel()))
    questions = [letter * count + "?" for count, letter in enumerate("abcdef", 1)]
    ours.generate_until(generations([SHOTS + question for question in questions], max_gen_toks=1))
    assert sum(embedded) == 1 + len(SHOTS) + sum(map(len, questions))


def test_each_request_keeps_its_own_settings_and_stops_as_in_stock():
    ours, stock = pair()
    (whole,) = stock.generate_until(generations(PROMPTS[:1], until=[], max_gen_toks=12))
    mixed = generations(until=[whole[-3:-1]], max_gen_toks=12) + generations(until=[], max_gen_toks=2)
    expected = stock.generate_until(mixed)
    assert ours.generate_until(mixed) == expected
    assert len(expected[0]) < len(whole)


def test_denoising_steps_reach_generated_answers_but_not_log_likelihoods():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    one, five = (SharingLM(model, tokenizer, 16, steps) for steps in (1, 5))
    expected = []
    for prompt in PROMPTS:
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=4, denoising_steps=5)
        expected.append(tokenizer.decode(tokens[0, 1 + len(prompt) :], skip_special_tokens=True))
    assert five.generate_until(generations(until=[])) == expected != one.generate_until(generations(until=[]))

    tokens = tokenizer(PROMPTS[0] + "z", return_tensors="pt").input_ids
    hint_free = model(tokens).logits[0, -2].log_softmax(0)[tokens[0, -1]].item()
    assert five.loglikelihood(continuations()) == one.loglikelihood(continuations())
    assert five.loglikelihood(requests("loglikelihood", [(PROMPTS[0], "z")]))[0][0] == pytest.approx(hint_free, 1e-4)


@given(st.lists(st.integers(1, 9000), max_size=30), st.integers(1, 8), st.integers(0, 3000))
def test_batches_hold_each_row_once_within_their_limits(lengths, rows, padding):
    batches = list(similar_lengths(lengths, rows, padding))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in ([lengths[index] for index in batch] for batch in batches):
        assert len(batch) <= rows
        assert len(batch) * max(batch) <= min(MAX_TOKENS, sum(batch) + padding)
