import json

import pytest
import torch
from transformers import AutoModel
from transformers.cache_utils import DFlashCache

from scl_hf.drafter import Drafter, body
from scl_hf.drafter.backbone import embedder, run_tapped
from scl_hf.drafter.copying import SPAN, match_patterns, prompt_lookup, recent_tokens
from scl_hf.errors import InputError
from tests.drafter import drafting
from tests.drafter.drafting import VOCABULARY, prompts


@torch.no_grad()
def token_chances(model, drafter, tokens, anchor, hint):
    """[slots, vocabulary + 1], the last being "another token"."""
    embed, (_, states) = embedder(model), run_tapped(model, drafter.config.target_layer_ids, input_ids=tokens)
    features = drafter.read(embed, tokens, states, torch.arange(tokens.shape[1]))
    blocks = drafter.encode(embed, tokens, features, torch.tensor([[anchor]]))
    chances = drafter.denoise(embed, blocks, hint[None, None], drafter.head.output_weight())[0, 0]
    return torch.zeros(len(hint), VOCABULARY + 1).index_add(1, blocks.token_of[0] % (VOCABULARY + 1), chances)


@pytest.mark.parametrize("anchor", [1, 6, 13])
def test_no_slot_sees_its_own_label_or_later_text(anchor):
    model, tokens = drafting.backbone(), prompts(20)["input_ids"]
    drafter, label = drafting.drafter(model), tokens[0, anchor + 1 : anchor + 5]
    chances = token_chances(model, drafter, tokens, anchor, label)
    torch.testing.assert_close(chances.sum(1), torch.ones(4))
    torch.testing.assert_close(token_chances(model, drafter, tokens[:, : anchor + 1], anchor, label), chances)
    for slot in range(4):
        other = tokens.clone()
        other[0, anchor + 1 + slot :] = (other[0, anchor + 1 + slot :] + 1) % VOCABULARY
        changed = token_chances(model, drafter, other, anchor, other[0, anchor + 1 : anchor + 5])
        torch.testing.assert_close(changed[: slot + 1], chances[: slot + 1])
        assert slot == 3 or not torch.allclose(changed[slot + 1], chances[slot + 1], atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_match_patterns_are_those_of_a_plain_comparison(seed):
    torch.manual_seed(seed)
    text, draft = torch.randint(2, (15,)).tolist(), torch.randint(2, (SPAN + 2,)).tolist()
    expected = [
        [sum(2**m for m in range(min(SPAN, at)) if text[at - 1 - m] == draft[slot + SPAN - 1 - m]) for at in range(15)]
        for slot in range(3)
    ]
    assert match_patterns(torch.tensor([text]), torch.tensor([[draft]]))[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("xabc1yybc2zzabc", "1yyb"), ("pa1qra2sta", "2sta"), ("xyabab", "abab"), ("abc", "cccc")],
    ids=["longest", "latest", "a loop goes on", "no match"],
)
def test_the_first_hint_follows_the_best_match_and_reads_nothing_after_the_anchor(text, expected):
    tokens, anchors = torch.tensor([list((text + "!abc?").encode())]), torch.tensor([[len(text) - 1]])
    assert bytes(prompt_lookup(tokens, recent_tokens(tokens, anchors), anchors, 4)[0, 0].tolist()).decode() == expected


@torch.no_grad()
@pytest.mark.parametrize("anchor", [3, 15])
def test_the_saved_body_gives_our_states_in_stock_transformers(tmp_path, anchor):
    model, tokens = drafting.backbone(), prompts(20)["input_ids"]
    drafter = drafting.drafter(model, sliding_window=9)
    drafter.save_pretrained(tmp_path)
    _, states = run_tapped(model, drafter.config.target_layer_ids, input_ids=tokens)
    block = embedder(model)(torch.tensor([[tokens[0, anchor], *[drafter.config.mask_token_id] * 4]]))
    stock = AutoModel.from_pretrained(tmp_path)
    cache = DFlashCache(config=stock.config)
    cache.activate_past_recording()
    cache.set_previous_accepted_tokens(anchor)
    expected = stock(block, states[:, :anchor], cache=cache).last_hidden_state[:, 1:]
    context = body.keys_and_values(
        drafter.body, body.fuse(drafter.body, states * drafter.head.tap_scale), torch.arange(20)
    )
    ours = body.slot_states(drafter.body, context, block[:, None, :2], torch.tensor([[anchor]]))[:, 0]
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_stock_generate_runs_the_saved_folder_as_an_assistant(tmp_path):
    model, inputs = drafting.backbone(), prompts(6) | {"max_new_tokens": 24}
    drafting.drafter(model, sliding_window=9).save_pretrained(tmp_path)
    assistant, calls = AutoModel.from_pretrained(tmp_path), []
    assistant.register_forward_hook(lambda *_: calls.append(1))
    assert model.generate(**inputs, assistant_model=assistant, speculation_type="dflash").equal(
        model.generate(**inputs)
    )
    assert calls
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors", "scl"}
    assert json.loads((tmp_path / "config.json").read_text())["vocab_size"] == VOCABULARY


def test_a_saved_drafter_loads_exactly(tmp_path):
    drafter = drafting.drafter(drafting.backbone(), denoising_steps=2)
    drafter.save_pretrained(tmp_path / "drafter")
    loaded = Drafter.from_pretrained(tmp_path, subfolder="drafter")
    torch.testing.assert_close(loaded.state_dict(), drafter.state_dict(), atol=0, rtol=0)
    assert loaded.config.denoising_steps == 2
    with pytest.raises(InputError, match="holds no drafter"):
        Drafter.from_pretrained(tmp_path)
