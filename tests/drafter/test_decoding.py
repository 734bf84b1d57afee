import itertools
import logging

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from scipy.stats import chisquare
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, LogitsProcessorList

from scl_hf.drafter import choosing, generate
from scl_hf.drafter.backbone import signature
from scl_hf.errors import InputError
from tests import tiny
from tests.drafter import drafting
from tests.drafter.drafting import VOCABULARY, passes, prompts


def compare(model, inputs, draft_tokens=12, seed=0, **settings):
    """Demand stock's tokens, and return the number of passes that drafting saved."""
    settings = {"max_new_tokens": 18, "pad_token_id": 0} | inputs | settings
    drafter = drafting.drafter(model, seed)
    with passes(model) as stock:
        torch.manual_seed(seed)
        expected = model.generate(**settings)
    with passes(model) as ours:
        torch.manual_seed(seed)
        assert generate(model, drafter, draft_tokens=draft_tokens, **settings).tolist() == expected.tolist()
    return len(stock) - len(ours)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "gemma3_text", "qwen2", "granite"])
@pytest.mark.parametrize("lengths", [(9,), (3, 11, 1)])
def test_greedy_output_is_stocks_in_fewer_passes(architecture, lengths):
    assert compare(drafting.backbone(architecture), prompts(*lengths)) > 0


@pytest.mark.parametrize("seed", range(8))
def test_eos_and_the_length_limit_may_fall_inside_a_block(seed):
    model, inputs = drafting.backbone(seed=seed), prompts(*[(6,), (2, 7, 5, 7)][seed % 2], seed=seed)
    free = model.generate(**inputs, max_new_tokens=12, pad_token_id=0)[0, -12:].tolist()
    latest = max(set(free), key=free.index)
    compare(model, inputs, 30, seed, eos_token_id=[latest, 1], pad_token_id=None)
    compare(model, inputs, 30, seed, max_new_tokens=1 + seed)


def test_a_text_may_outgrow_the_buffers(monkeypatch):
    monkeypatch.setattr("scl_hf.drafter.cache.SPARE", 1)
    monkeypatch.setattr("scl_hf.drafter.proposer.SPARE", 1)
    assert compare(drafting.backbone(), prompts(2, 4), max_new_tokens=40) > 0


@pytest.mark.parametrize("lengths", [(5,), (5, 2, 4)])
def test_the_measured_pace_gives_the_same_output(lengths):
    compare(drafting.backbone(), prompts(*lengths), None, max_new_tokens=40)


@pytest.mark.parametrize(
    ("lengths", "settings"),
    [
        ((8,), {"repetition_penalty": 1.7, "no_repeat_ngram_size": 4}),
        ((8,), {"min_new_tokens": 9, "eos_token_id": 3, "bad_words_ids": [[2, 4]]}),
        ((8,), {"guidance_scale": 1.5}),  # this processor keeps a cache of its own
        ((8,), {"do_sample": True, "temperature": 0.7, "top_p": 0.9}),
        ((8, 3), {"repetition_penalty": 1.7, "suppress_tokens": [2]}),
    ],
)
def test_processors_and_a_seed_give_stocks_output(lengths, settings):
    assert compare(drafting.backbone(), prompts(*lengths), **settings) > 0


@pytest.mark.parametrize("texts", [["abcabcab"], ["abcabcab", "xyzxyzxy"]])
def test_stop_strings_end_the_text_where_stock_does(texts):
    model, tokenizer = tiny.backbone(), tiny.tokenizer()
    inputs = dict(tokenizer(texts, return_tensors="pt"))
    letters = tokenizer.convert_tokens_to_ids(list("abc"))
    inputs["suppress_tokens"] = [token for token in range(tiny.VOCABULARY) if token not in letters]
    free = model.generate(**inputs, max_new_tokens=18, pad_token_id=0)
    stop = {"stop_strings": [tokenizer.decode(free[0, 14:19])], "tokenizer": tokenizer}
    assert model.generate(**inputs, **stop, max_new_tokens=18, pad_token_id=0)[0].tolist() != free[0].tolist()
    assert compare(model, inputs, 30, **stop) > 0


class Recorder(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")

    def __call__(self, input_ids, scores):
        self.put(input_ids)
        return scores


@pytest.mark.parametrize("lengths", [(6,), (6, 3)])
def test_a_streamer_and_a_users_processor_get_the_calls_that_stock_makes(lengths):
    model, ours, stock = drafting.backbone(), Recorder(), Recorder()
    inputs = prompts(*lengths) | {"max_new_tokens": 12}
    model.generate(**inputs, streamer=stock, logits_processor=LogitsProcessorList([stock]))
    processors = LogitsProcessorList([ours])
    generate(model, drafting.drafter(model), **inputs, streamer=ours, logits_processor=processors, draft_tokens=12)
    assert ours == stock


def test_scores_logits_and_the_cache_are_stocks():
    model = drafting.backbone()
    details = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    inputs = prompts(6) | details | {"max_new_tokens": 12, "repetition_penalty": 1.3}
    stock, ours = model.generate(**inputs), generate(model, drafting.drafter(model), **inputs, draft_tokens=12)
    for name in ("sequences", "scores", "logits"):
        torch.testing.assert_close(ours[name], stock[name], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.cache.layers[1].keys, stock.cache.layers[1].keys, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 2}, {"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 2}],
    ids=str,
)
def test_what_cannot_be_drafted_is_decoded_by_stock(settings):
    assert compare(drafting.backbone(), prompts(6), max_new_tokens=6, **settings) == 0


def test_a_users_cache_is_filled_as_by_stock():
    model, cache = drafting.backbone(), DynamicCache()
    tokens = generate(model, drafting.drafter(model), **prompts(6), max_new_tokens=5, cache=cache)
    assert cache.get_seq_length() == tokens.shape[1] - 1


def test_a_recurrent_cache_and_changing_rope_are_decoded_by_stock():
    assert compare(drafting.backbone("lfm2", layer_types=["conv", "full_attention", "conv"]), prompts(6)) == 0
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert compare(drafting.backbone(rope_parameters=rope, max_position_embeddings=12), prompts(6)) == 0


@pytest.mark.parametrize(("architecture", "sizes"), [("bloom", {}), ("gpt2", {"n_positions": 24})])
def test_alibi_and_learned_positions_are_drafted(architecture, sizes):
    sizes |= {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, initializer_range=0.3, **sizes)).eval()
    assert compare(model, prompts(6), eos_token_id=None) > 0
    compare(model, prompts(6, 2), eos_token_id=None)


def test_lora_is_drafted_and_prompt_tuning_is_not():
    lora = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    assert compare(get_peft_model(drafting.backbone(), lora).eval(), prompts(6)) > 0
    tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert compare(get_peft_model(drafting.backbone(), tuning).eval(), prompts(6)) == 0


@pytest.mark.parametrize("other", [{"seed": 1}, {"hidden_size": 16}])
def test_a_drafter_for_other_weights_gives_the_right_output_and_says_so_once(other, caplog):
    model, stranger = drafting.backbone(), drafting.backbone(**other)
    drafter, inputs = drafting.drafter(model), prompts(6) | {"max_new_tokens": 9}
    drafter.config.backbone_signature = signature(model, drafter).tolist()
    with caplog.at_level(logging.WARNING, "scl_hf"):
        generate(model.bfloat16(), drafter, **inputs)
        assert "slow" not in caplog.text
        for _ in range(2):
            assert generate(stranger, drafter, **inputs).equal(stranger.generate(**inputs))
    assert caplog.text.count("will be slow") == 1


def test_a_seed_samples_the_same_batch_whatever_is_drafted():
    model, results = drafting.backbone(), []
    drafter = drafting.drafter(model)
    for draft_tokens in (0, 9):
        torch.manual_seed(1)
        results.append(
            generate(model, drafter, **prompts(4, 6), do_sample=True, max_new_tokens=9, draft_tokens=draft_tokens)
        )
    assert results[0].equal(results[1])


def sampling_p_value():
    """Sampled triples of three tokens against their exact chances."""
    model, count = drafting.backbone(vocab_size=3, num_hidden_layers=2), 1200
    prompt, triples = [0, 1, 2, 0], list(itertools.product(range(3), repeat=3))
    texts = torch.tensor([[*prompt, *triple] for triple in triples])
    with torch.no_grad():
        scores = (model(texts).logits[:, 3:-1].double() / 3).log_softmax(-1)
    expected = scores.gather(-1, texts[:, 4:, None]).sum((1, 2)).exp() * count
    drafter = drafting.drafter(model, draft_vocab_size=3)
    settings = {"do_sample": True, "temperature": 3.0, "max_new_tokens": 3, "draft_tokens": 1, "draft_steps": 1}
    drawn = generate(model, drafter, torch.tensor([prompt] * count), **settings)[:, 4:].tolist()
    return chisquare([drawn.count(list(triple)) for triple in triples], expected).pvalue


def test_sampling_keeps_the_backbones_distribution():
    assert sampling_p_value() > 0.01


def test_the_chi_squared_test_fails_for_a_wrong_acceptance_rule(monkeypatch):
    follow = choosing.Chooser.follow

    def second_chance(self, texts, trees, logits):
        """Accept a draft with the backbone's chance, and otherwise sample without leaving the draft out."""
        logits = logits.clone()
        for row, tree in zip(logits, trees, strict=True):
            if len(tree) > 1 and torch.rand(()) < (row[0] / 3).softmax(-1)[tree[1][0]]:
                row[0, tree[1][0]] = 1e4
        return follow(self, texts, trees, logits)

    monkeypatch.setattr(choosing.Chooser, "follow", second_chance)
    assert sampling_p_value() < 1e-6


def test_a_bad_number_of_drafts_is_refused():
    model = drafting.backbone()
    with pytest.raises(InputError, match="draft_tokens must be"):
        generate(model, drafting.drafter(model), **prompts(3), draft_tokens=-1)


def test_ranks_that_must_keep_in_step_decode_by_stock(monkeypatch):
    model, calls = drafting.backbone(), []
    drafter = drafting.drafter(model)
    monkeypatch.setattr(model, "generate", lambda **settings: calls.append(settings))
    generate(model, drafter, synced_gpus=True)
    model.get_input_embeddings().weight.ds_id = 0  # ZeRO-3's mark
    generate(model, drafter)
    assert calls == [{"synced_gpus": True}, {}]


def test_a_model_whose_layers_are_offloaded_by_a_device_map_is_drafted(tmp_path):
    drafting.backbone().save_pretrained(tmp_path)
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu"}
    places |= dict.fromkeys(("model.layers", "model.norm", "lm_head"), "disk")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offloaded")
    assert compare(model, prompts(6), eos_token_id=None) > 0
