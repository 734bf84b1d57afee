import numpy as np
import pytest
import torch
from transformers import CompileConfig, StoppingCriteriaList, TextIteratorStreamer

from scl_hf import SCLForCausalLM
from scl_hf.core import Hint, fold
from scl_hf.core.randomness import normal
from scl_hf.errors import InputError
from tests import tiny

PROMPT = torch.tensor([[0, 40, 41, 42, 43]])
GREEDY = {"max_new_tokens": 10, "do_sample": False, "eos_token_id": None, "pad_token_id": 1}


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def trained():
    """Trained on a coin: after token 5 comes 6 with probability 0.6, else 7. Its head trusts its hints."""
    model = SCLForCausalLM.from_backbone(tiny.backbone(vocab_size=8, num_hidden_layers=1), consistency_weight=0.01)
    ids = torch.tensor([[5, 6]] * 60 + [[5, 7]] * 40)
    optimizer = torch.optim.Adam(model.train().parameters(), 0.01)
    for step in range(300):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 300)
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@pytest.mark.parametrize("from_noise", [False, True])
@torch.no_grad()
def test_five_steps_match_a_literal_loop(model, from_noise):
    alpha_bar, tokens = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)), PROMPT
    for _ in range(10):
        state = model.model(input_ids=tokens).last_hidden_state[:, -1]
        key, guess = fold(tokens[:, -1], 0), None
        for t in (1000, 800, 600, 400, 200):
            if guess is None:
                hint = normal(key, (32,)) * from_noise
            else:
                level = float(alpha_bar[t - 1])
                hint = level**0.5 * model.embed_labels(guess) + (1 - level) ** 0.5 * normal(fold(key, t), (32,))
            guess = model.lm_head(model.scl_head(state, Hint(hint, torch.tensor([t])))).argmax(-1)
        tokens = torch.cat([tokens, guess[:, None]], dim=1)
    assert torch.equal(model.generate(PROMPT, denoising_steps=5, start_from_noise=from_noise, **GREEDY), tokens)
    assert not torch.equal(model.generate(PROMPT, **GREEDY), tokens)


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_greedy_tokens_are_the_same_alone_in_a_batch_and_with_any_cache(steps, architecture):
    model, settings = tiny.model(architecture), {"denoising_steps": steps, **GREEDY}
    alone = model.generate(PROMPT, **settings)[0, -10:]
    ids = torch.tensor([[0, 9, 8, 7, 6, 5, 4, 3], [1, 1, 1, *PROMPT[0]]])
    mask = torch.tensor([[1] * 8, [0] * 3 + [1] * 5])
    for cache in ({}, {"use_cache": False}, {"cache_implementation": "static"}):
        assert torch.equal(model.generate(ids, attention_mask=mask, **settings, **cache)[1, -10:], alone)
        assert torch.equal(model.generate(PROMPT, **settings, **cache)[0, -10:], alone)


def test_a_fresh_wrap_generates_what_its_backbone_does():
    expected = tiny.backbone().generate(PROMPT, **GREEDY)
    assert torch.equal(
        SCLForCausalLM.from_backbone(tiny.backbone()).generate(PROMPT, denoising_steps=5, **GREEDY), expected
    )


def test_the_backbone_runs_once_a_token():
    model, calls = tiny.model(), []
    model.generate(PROMPT, denoising_steps=5, **GREEDY)  # the check of the backbone comes first
    for name in ("model.layers.0", "scl_head"):
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: calls.append(name))
    model.generate(PROMPT, denoising_steps=5, **GREEDY)
    assert (calls.count("model.layers.0"), calls.count("scl_head")) == (10, 40)


def draws(model, **settings):
    torch.manual_seed(0)
    prompts = torch.full((2000, 1), 5)
    return model.generate(prompts, max_new_tokens=1, denoising_steps=5, pad_token_id=1, **settings)[:, 1]


def test_sampling_at_five_steps_does_not_collapse_to_greedy(trained):
    state, seven = trained.model(input_ids=torch.tensor([[5]]))[0][:, -1], torch.tensor([7])
    hinted = trained.denoise(state, trained.noise().hint_at(trained.embed_labels(seven), 200, seven))
    assert trained.project(hinted).softmax(-1)[0, 7] > 0.9  # so a fed-back argmax would decide the token
    assert (draws(trained, do_sample=True) == 6).float().mean().item() == pytest.approx(0.6, abs=0.1)


@pytest.mark.parametrize("sample", [False, True])
def test_a_banned_word_never_appears_and_is_never_fed_back(trained, sample):
    tokens = draws(trained, do_sample=sample, bad_words_ids=[[6]])
    assert not (tokens == 6).any()
    assert (tokens == 7).float().mean() > 0.95


def test_stopping_criteria_and_streamers_work(model):
    tokenizer = tiny.tokenizer()
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    stop = StoppingCriteriaList([lambda ids, scores: torch.tensor([ids.shape[1] >= 9])])
    tokens = model.generate(PROMPT, denoising_steps=5, stopping_criteria=stop, streamer=streamer, **GREEDY)
    assert torch.equal(tokens, model.generate(PROMPT, denoising_steps=5, **GREEDY)[:, :9])
    assert "".join(streamer) == tokenizer.decode(tokens[0, 5:])


def test_beam_search_works_at_one_step():
    expected = tiny.backbone().generate(PROMPT, num_beams=3, **GREEDY)
    assert torch.equal(SCLForCausalLM.from_backbone(tiny.backbone()).generate(PROMPT, num_beams=3, **GREEDY), expected)


@pytest.mark.parametrize("option", [{"num_beams": 2}, {"guidance_scale": 2.0}, {"prompt_lookup_num_tokens": 2}])
def test_what_cannot_denoise_is_refused(model, option):
    with pytest.raises(InputError, match="Pass denoising_steps=1"):
        model.generate(PROMPT, denoising_steps=5, **option, **GREEDY)


def test_the_configs_step_count_is_the_default():
    model = tiny.model()
    expected = model.generate(PROMPT, denoising_steps=5, **GREEDY)
    model.config.denoising_steps = 5
    assert torch.equal(model.generate(PROMPT, **GREEDY), expected)


@pytest.mark.slow
def test_compiled_decoding_is_one_graph_and_gives_the_same_tokens_in_one_step_and_in_five():
    model, ids, graphs = tiny.model(), tiny.batch((9,))["input_ids"], []
    compiled = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    compiled._compile_all_devices = True
    for steps, count in ((1, 1), (5, 2), (5, 2)):
        settings = {"max_new_tokens": 12, "eos_token_id": None, "denoising_steps": steps}
        tokens = model.generate(ids, cache_implementation="static", compile_config=compiled, **settings)
        assert torch.equal(tokens, model.generate(ids, **settings))
        assert len(graphs) == count
