import pytest
import torch

from scl_hf import SCLForCausalLM
from scl_hf.drafter import generate
from scl_hf.lm.batch_generation import generate_all
from tests import tiny
from tests.drafter import drafting

GREEDY = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}


def device_map(model, devices):
    """As `device_map="auto"` fills two cards. An `lm_head` that is tied stays with the embeddings."""
    if devices == 1:
        return {"": 0}
    later = [f"model.layers.{n}" for n in range(1, model.config.get_text_config().num_hidden_layers)]
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0"], 0)
    places |= dict.fromkeys([*later, "model.norm", "model.rotary_emb"], 1)
    return places | {"lm_head": 0 if model.config.get_text_config().tie_word_embeddings else 1}


def spread(model, devices, folder):
    model.save_pretrained(folder)
    return SCLForCausalLM.from_pretrained(folder, device_map=device_map(model, devices))


def on_cuda(inputs):
    return {name: value.to("cuda") for name, value in inputs.items()}


@pytest.mark.parametrize(("devices", "tied"), [(1, False), (2, False), (2, True)])
def test_denoising_gives_the_cpus_tokens_and_waits_no_more_than_one_step_does(cuda, tmp_path, devices, tied):
    cuda.require(devices)
    model, prompts, counts = tiny.model(tie_word_embeddings=tied), drafting.prompts(5, 3), []
    expected = model.generate(**prompts, **GREEDY, denoising_steps=3)
    assert not expected.equal(model.generate(**prompts, **GREEDY))
    with cuda:
        model, prompts = spread(model, devices, tmp_path), on_cuda(prompts)
        assert model.generate(**prompts, **GREEDY, denoising_steps=3).tolist() == expected.tolist()
        for steps in (1, 3):
            with cuda.counting_waits() as waits:
                model.generate(**prompts, **GREEDY, denoising_steps=steps)
                counts.append(len(waits()))
    assert counts[1] == counts[0]


def test_denoising_and_drafting_work_where_the_last_layers_are_offloaded(cuda, tmp_path):
    model, prompts = tiny.model(), drafting.prompts(5)
    ways = [{"denoising_steps": 3}, {"drafter": drafting.drafter(model), "draft_tokens": 3}]
    expected = [model.generate(**prompts, **GREEDY, **way).tolist() for way in ways]
    model.save_pretrained(tmp_path)
    with cuda:
        places = {name: "cpu" if place else 0 for name, place in device_map(model, 2).items()}
        model = SCLForCausalLM.from_pretrained(tmp_path, device_map=places)
        assert [model.generate(**on_cuda(prompts), **GREEDY, **way).tolist() for way in ways] == expected


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_on_two_devices_scores_a_batch_as_on_the_cpu(cuda, tmp_path, tied):
    cuda.require(2)
    model, batch = tiny.model(tie_word_embeddings=tied), tiny.batch()
    expected = model(**batch).loss.item()
    with cuda, torch.no_grad():
        model = spread(model, 2, tmp_path)
        for loss_only in (False, True):
            assert model(**on_cuda(batch), loss_only=loss_only).loss.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("devices", "tied", "lengths"), [(1, False, (6,)), (2, False, (6, 4)), (2, True, (6,))])
def test_drafting_gives_the_cpus_tokens(cuda, tmp_path, devices, tied, lengths):
    cuda.require(devices)
    model, prompts = drafting.backbone(tie_word_embeddings=tied), drafting.prompts(*lengths)
    drafter, settings = drafting.drafter(model), GREEDY | {"max_new_tokens": 8}
    expected = model.generate(**prompts, **settings)
    with cuda:
        model = spread(model, devices, tmp_path).backbone
        with drafting.passes(model) as passes:
            output = generate(model, drafter, **on_cuda(prompts), **settings, draft_tokens=7, draft_steps=2)
        assert output.tolist() == expected.tolist()
    assert 1 < len(passes) < 8


def test_a_round_of_drafting_waits_once_for_each_denoising_step_and_once_for_the_backbone(cuda):
    model, seen = drafting.backbone(), []
    drafter = drafting.drafter(model)
    with cuda, cuda.counting_waits() as waits:
        model.to("cuda").lm_head.register_forward_hook(lambda *_: seen.append(waits()))
        generate(model, drafter, **on_cuda(drafting.prompts(6)), max_new_tokens=10, draft_tokens=3, draft_steps=2)
    assert len(second_round := seen[2][len(seen[1]) :]) <= 3, second_round


@pytest.mark.parametrize("devices", [1, 2])
def test_answering_many_prompts_gives_the_cpus_tokens(cuda, tmp_path, devices):
    cuda.require(devices)
    model, prompts = tiny.model(), [[0, 7, 8, 9], [0, 7, 8, 4, 5], [0, 3]]
    expected = dict(generate_all(model, prompts, 3, batch_size=2))
    with cuda:
        assert dict(generate_all(spread(model, devices, tmp_path), prompts, 3, batch_size=2)) == expected
