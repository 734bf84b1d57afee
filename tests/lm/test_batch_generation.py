import random
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig

from scl_hf import SCLForCausalLM
from scl_hf.lm import batch_generation
from scl_hf.lm.adapters import add_adapter
from scl_hf.lm.batch_generation import generate_all
from scl_hf.lm.fast import slots
from tests import tiny
from tests.drafter import drafting
from tests.lm import architectures

STOPS = list(range(2, 30))  # a random model then ends its answers at uneven lengths
QUICK = ("gemma2", "gemma3_text", "gpt2", "lfm2", "mamba")
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 100.0}


def stopping(model):
    model.generation_config.eos_token_id = STOPS
    return model.eval()


def prompts(count=9, seed=0):
    """Of uneven length, with two different beginnings."""
    draw = random.Random(seed)
    starts = [[draw.randrange(30, tiny.VOCABULARY) for _ in range(length)] for length in (7, 11)]
    tails = ([draw.randrange(30, tiny.VOCABULARY) for _ in range(draw.randrange(9))] for _ in range(count - 1))
    return [[40], *(starts[index % 2] + tail for index, tail in enumerate(tails))]


def one_by_one(model, inputs, new_tokens, **arguments):
    outputs = (
        model.generate(torch.tensor([p]), max_new_tokens=new_tokens, do_sample=False, **arguments) for p in inputs
    )
    return [output[0, len(prompt) :].tolist() for prompt, output in zip(inputs, outputs, strict=True)]


def together(model, inputs, *arguments, **options):
    answers = list(generate_all(model, inputs, *arguments, **options))
    assert sorted(index for index, _ in answers) == list(range(len(inputs)))
    return [tokens for _, tokens in sorted(answers)]


@pytest.fixture(scope="module")
def llama():
    return stopping(tiny.model())


@pytest.fixture
def passes(llama):
    """The number of tokens in each forward pass."""
    sizes = []
    assert llama.runner.packing_obstacle is None  # its probe would be counted
    with llama.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel())):
        yield sizes


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in architectures.ALL]
)
def test_each_answer_is_that_of_stock_generate_on_its_prompt_alone(name):
    backbone = stopping(architectures.backbone(name))
    expected = one_by_one(backbone, prompts(5), 8)
    assert together(SCLForCausalLM.from_backbone(backbone).eval(), prompts(5), 8, 3) == expected


def test_longrope_switches_its_frequencies_for_each_sequence_by_itself():
    model = stopping(tiny.model("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=16))
    assert together(model, prompts(), 4) == one_by_one(model.backbone, prompts(), 4)


@settings(max_examples=8)
@given(
    st.lists(st.lists(st.integers(30, 32), min_size=1, max_size=12), min_size=1, max_size=10),
    st.integers(1, 6),
    st.integers(1, 20),
    st.integers(5_000, 40_000),
)
def test_no_batch_size_memory_or_overlap_of_prompts_changes_an_answer(llama, inputs, size, prefill, memory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch_generation, "PREFILL_TOKENS", prefill)
        patch.setattr(batch_generation, "_cache_memory", lambda _: memory)
        for name in ("GROWTH", "CPU_GROUP", "QUERY_BLOCK"):
            patch.setattr(slots, name, 2)
        assert together(llama, inputs, 8, size) == one_by_one(llama.backbone, inputs, 8)


def test_no_padding_or_shared_beginning_is_run_and_a_finished_slot_is_refilled(llama, passes):
    inputs = [[*range(40, 90), 100 + index, 200] for index in range(12)]
    answers = together(llama, inputs, 12, 4)
    generated = sum(map(len, answers))
    assert len(set(map(len, answers))) > 2
    assert sum(passes) == 50 + 12 + generated
    assert len(passes) <= 1 + generated // 4 + 12


def test_denoising_steps_an_adapter_and_a_generation_configs_constraints_are_honoured():
    model = stopping(tiny.model())
    plain, denoised = (one_by_one(model, prompts(4), 6, denoising_steps=steps) for steps in (1, 3))
    assert together(model, prompts(4), 6, denoising_steps=3) == denoised != plain
    adapted = add_adapter(model, LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "v_proj"])).eval()
    assert together(adapted, prompts(4), 6) == one_by_one(model, prompts(4), 6) != plain
    model.generation_config.suppress_tokens = [answer[0] for answer in one_by_one(model, prompts(4), 1)]
    assert together(adapted, prompts(4), 6) == one_by_one(model, prompts(4), 6)


def test_a_model_of_format_1_answers_with_its_head():
    model = SCLForCausalLM.from_pretrained(Path(__file__).parents[1] / "stored/format-1/model").eval()
    inputs = [[token % model.config.vocab_size for token in prompt] for prompt in prompts(4)]
    assert together(model, inputs, 6, denoising_steps=1) == one_by_one(model, inputs, 6, denoising_steps=1)


@pytest.mark.parametrize(("count", "drafted"), [(2, [2]), (12, [1])])
def test_a_drafter_gets_a_small_batch_or_the_last_sequence_and_changes_no_answer(count, drafted, monkeypatch):
    model, sizes = SCLForCausalLM.from_backbone(drafting.counting_backbone()).eval(), []
    model.generation_config.eos_token_id = 31
    inputs = [[3, 20], *([2 + index, 28] for index in range(count - 1))]
    expected = one_by_one(model, inputs, 16)
    model.drafter, generate = drafting.drafter(model.backbone), model.generate
    monkeypatch.setattr(model, "generate", lambda **given: sizes.append(len(given["input_ids"])) or generate(**given))
    assert together(model, inputs, 16) == expected
    assert sizes[-1:] == drafted


@pytest.mark.parametrize("steps", [1, 2])
def test_an_answer_ends_with_the_context_or_when_it_is_declared_over(steps):
    model = tiny.model("gpt2", max_position_embeddings=12).eval()
    model.generation_config.eos_token_id = None
    inputs = [[40] * length for length in (2, 3, 9, 11)]
    assert [len(answer) for answer in together(model, inputs, 5, denoising_steps=steps)] == [5, 5, 3, 1]
    short = together(model, inputs, 5, denoising_steps=steps, is_over=lambda tokens: len(tokens) == 2)
    assert [len(answer) for answer in short] == [2, 2, 2, 1]
