import pytest
import torch

from scl_hf.drafter import Drafter, generate
from scl_hf.drafter.backbone import run_tapped
from scl_hf.drafter.loss import draw_targets
from scl_hf.drafter.optimizer import orthogonalize
from scl_hf.drafter.replay import DRAFT_TOKENS, answer_length, drafter_passes, lookup_passes
from scl_hf.drafter.teacher import Teacher
from scl_hf.drafter.training import BlockTrainer, BlockTrainingArguments
from scl_hf.errors import InputError
from tests import tiny
from tests.drafter import drafting

PROMPT = 4


def own_answers(model, count, seed=0, length=11):
    prompts = torch.randint(2, model.config.vocab_size, (count, PROMPT), generator=torch.Generator().manual_seed(seed))
    texts = model.generate(prompts, max_new_tokens=length, pad_token_id=0).tolist()
    return [{"input_ids": text, "labels": [-100] * PROMPT + text[PROMPT:]} for text in texts]


def trainer(folder, model, count=16, **overrides):
    quiet = {"disable_tqdm": True, "save_strategy": "no", "bf16": False, "max_steps": 4, "warmup_steps": 0}
    args = BlockTrainingArguments(str(folder), **quiet | overrides)
    return BlockTrainer(Teacher(model), args, own_answers(model, count), own_answers(model, 8, seed=1))


@pytest.mark.parametrize("objective", ["scl", "supervised"])
def test_training_gains_tokens_a_pass_on_new_prompts_and_leaves_the_backbone_alone(tmp_path, objective):
    model = drafting.counting_backbone()
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    run = trainer(tmp_path, model, 32, objective=objective, max_steps=16, learning_rate=5e-2)
    before = run.evaluate()
    run.train()
    after = run.evaluate()
    assert after["eval_tokens_per_pass"] > 1.5 * max(
        before["eval_tokens_per_pass"], after["eval_lookup_tokens_per_pass"]
    )
    assert bool(tiny.logged(run.state.log_history, "consistency_loss")) == (objective == "scl")
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert all(weight.grad is None for weight in model.parameters())


def test_the_body_alone_learns_not_to_draft_its_mask_token_through_tied_embeddings(tmp_path):
    model = drafting.backbone(vocab_size=16, tie_word_embeddings=True)
    model.generation_config.suppress_tokens = [15]
    run = trainer(tmp_path, model, max_steps=12, learning_rate=5e-2)
    run.train()
    assert run.model.config.mask_token_id == 15
    tokens, drafter = torch.tensor([example["input_ids"] for example in run.eval_dataset]), run.model
    with torch.no_grad():
        states = run_tapped(model, drafter.config.target_layer_ids, input_ids=tokens[:, :-1])[1]
        block = model.get_input_embeddings()(torch.nn.functional.pad(tokens[:, -1:], (0, 7), value=15))
        slots = drafter.body(block, states * drafter.head.tap_scale).last_hidden_state[:, 1:]
    assert (model.lm_head(slots).argmax(-1) == 15).float().mean() < 0.2


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    model = drafting.backbone()
    whole = trainer(tmp_path / "a", model, save_strategy="steps", save_steps=2, save_total_limit=None)
    whole.train()
    resumed = trainer(tmp_path / "b", model)
    resumed.train(str(tmp_path / "a" / "checkpoint-2"))
    resumed.save_model()
    torch.testing.assert_close(
        Drafter.from_pretrained(tmp_path / "b").state_dict(), whole.model.state_dict(), atol=0, rtol=0
    )


def test_a_drafter_trains_in_mixed_precision_over_a_bf16_backbone(tmp_path):
    losses = [
        trainer(tmp_path / str(half), drafting.backbone().bfloat16(), bf16=half, max_steps=2).train().training_loss
        for half in (True, False)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)


def test_states_that_do_not_fit_in_memory_are_computed_again(monkeypatch):
    model = drafting.backbone()
    examples, kept, forgetful = own_answers(model, 3), Teacher(model), Teacher(model)
    expected = kept.lesson(examples)
    with drafting.passes(model) as passes:
        torch.testing.assert_close(kept.lesson(examples), expected)
        assert not passes
        monkeypatch.setattr("scl_hf.drafter.teacher.MAX_KEPT_BYTES", 0)
        torch.testing.assert_close(forgetful.lesson(examples), expected)
    assert not forgetful.kept
    assert expected.top_tokens[:, PROMPT:, 0].equal(expected.tokens[:, PROMPT:])


def test_only_slots_inside_their_anchors_answer_have_weight():
    labels = [-100, -100, 2, 3, 4, -100, -100, 5, 6]
    lesson = Teacher(drafting.backbone()).lesson([{"input_ids": [max(label, 1) for label in labels], "labels": labels}])
    targets = draw_targets(lesson, torch.tensor([0]), 4)
    scored = {(int(targets.anchors[0, block]), slot) for block, slot in targets.weights[0].nonzero().tolist()}
    assert scored == {(1, 0), (1, 1), (1, 2), (2, 0), (2, 1), (3, 0), (6, 0), (6, 1), (7, 0)}


def test_the_replay_counts_the_passes_that_generation_makes():
    model = drafting.backbone()
    drafter, examples = drafting.drafter(model), own_answers(model, 2, length=20)
    counted = zip(examples, drafter_passes(drafter, Teacher(model), examples), lookup_passes(examples), strict=True)
    for example, ours, lookup in counted:
        inputs = {"inputs": torch.tensor([example["input_ids"][:PROMPT]]), "max_new_tokens": answer_length(example)}
        with drafting.passes(model) as made:
            generate(model, drafter, **inputs, draft_tokens=DRAFT_TOKENS)
        assert len(made) == ours
        with drafting.passes(model) as made:
            model.generate(**inputs, prompt_lookup_num_tokens=DRAFT_TOKENS, max_matching_ngram_size=3)
        assert len(made) == lookup


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_an_update_is_near_the_gradients_polar_factor(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(matrix := torch.randn(shape), full_matrices=False)
    torch.testing.assert_close(left.T @ orthogonalize(matrix) @ right.T, torch.eye(8), atol=0.35, rtol=0)


def test_a_setting_that_a_drafter_would_ignore_is_refused(tmp_path):
    with pytest.raises(InputError, match="hint_dropout has no meaning"):
        BlockTrainingArguments(str(tmp_path), hint_dropout=0.1)
