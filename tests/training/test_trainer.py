import json
import math

import pytest
import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    DataCollatorWithFlattening,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from scl_hf import SCLForCausalLM, SCLTrainer
from scl_hf.errors import DivergenceError, InputError
from tests import tiny


def trainer(folder, model=None, rows=None, callbacks=None, **overrides):
    return SCLTrainer(
        model or tiny.model(),
        tiny.arguments(folder, **overrides),
        train_dataset=rows or tiny.rows(16),
        eval_dataset=tiny.rows(7, seed=1),
        processing_class=tiny.tokenizer(),
        callbacks=callbacks,
    )


def trained(folder, **overrides):
    result = trainer(folder, **overrides)
    result.train()
    return result


def stock_trainer(ours, model, folder, **overrides):
    settings = {"max_steps": 3, "learning_rate": 1e-2, "per_device_train_batch_size": 4, "logging_steps": 1}
    args = TrainingArguments(folder, use_cpu=ours.args.use_cpu, save_strategy="no", **settings | overrides)
    return Trainer(model, args, ours.data_collator.collate, ours.train_dataset)


def test_training_lowers_the_held_out_loss_and_logs_every_figure(tmp_path):
    run = trained(tmp_path, model=tiny.backbone(), max_steps=12, eval_on_start=True, consistency_weight=3.0)
    before, step = run.state.log_history[0]["eval_loss"], run.state.log_history[5]
    assert run.evaluate()["eval_loss"] < before - 1
    assert step["consistency_loss"] > 0
    assert step["loss"] == pytest.approx(2 * step["label_loss"] + 3 * step["consistency_loss"], rel=1e-5)
    assert step["tokens_per_second"] > 0
    assert 0 <= step["mean_token_accuracy"] <= 1


@pytest.mark.parametrize("batch_size", [1, 3])
def test_eval_loss_is_the_backbones_nll_on_a_fresh_wrap(tmp_path, batch_size):
    run, backbone = trainer(tmp_path, tiny.backbone(), per_device_eval_batch_size=batch_size), tiny.backbone()
    batch = run.data_collator.collate(list(run.eval_dataset))
    output, labels = backbone(**batch), batch["labels"][:, 1:]
    metrics = run.evaluate()
    assert metrics["eval_loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    accuracy = (output.logits[:, :-1].argmax(-1) == labels).sum() / (labels != -100).sum()
    assert metrics["eval_mean_token_accuracy"] == pytest.approx(accuracy.item())


def test_no_accuracy_is_logged_when_every_token_had_a_hint(tmp_path):
    assert not tiny.logged(trained(tmp_path, hint_dropout=0.0).state.log_history, "mean_token_accuracy")


@pytest.mark.parametrize("passes", [1, 2])
def test_accumulation_does_not_change_the_trajectory(tmp_path, passes):
    whole = trained(tmp_path, label_passes=passes)
    split = trained(tmp_path, label_passes=passes, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    for key in ("loss", "label_loss", "consistency_loss", "grad_norm"):
        expected = tiny.logged(whole.state.log_history, key)
        assert tiny.logged(split.state.log_history, key) == pytest.approx(expected, rel=1e-4)


def test_noise_changes_with_the_step_and_the_seed(tmp_path):
    def losses(seed):
        run = trained(tmp_path, rows=tiny.rows(1), learning_rate=0.0, head_learning_rate=0.0, seed=seed)
        return tiny.logged(run.state.log_history, "consistency_loss")

    assert len(set(losses(1) + losses(2))) == 6
    assert losses(1) == losses(1)


def test_four_steps_equal_two_and_two(tmp_path):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    unbroken = trained(tmp_path / "a", **settings)
    resumed = trainer(tmp_path / "b", **settings)
    resumed.train(str(tmp_path / "a" / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_the_supervised_objective_is_plain_fine_tuning_and_saves_a_stock_model(tmp_path):
    ours = trained(tmp_path, model=SCLForCausalLM.from_backbone(tiny.backbone()), objective="supervised")
    stock = stock_trainer(ours, tiny.backbone(), tmp_path / "stock")
    stock.train()
    for key in ("loss", "grad_norm"):
        assert tiny.logged(ours.state.log_history, key) == pytest.approx(
            tiny.logged(stock.state.log_history, key), rel=1e-4
        )
    ours.save_model()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is LlamaForCausalLM
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(ours.model))


def test_the_supervised_objective_keeps_a_trained_head(tmp_path):
    run = trainer(tmp_path, objective="supervised")
    torch.testing.assert_close(tiny.logits(run.model), tiny.logits(tiny.model()))
    run.train()
    assert not tiny.logged(run.state.log_history, "consistency_loss")


def test_the_stock_trainer_trains_with_the_same_loss(tmp_path):
    ours = trainer(tmp_path)
    keys = []
    ours.model.register_forward_pre_hook(lambda _, args, kwargs: keys.append(kwargs["noise_keys"]), with_kwargs=True)
    ours.train()
    model = tiny.model()
    stock = stock_trainer(ours, model, tmp_path)
    with model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"noise_keys": keys.pop(0)}), with_kwargs=True
    ):
        stock.train()
    for key in ("loss", "grad_norm"):
        assert tiny.logged(stock.state.log_history, key) == pytest.approx(
            tiny.logged(ours.state.log_history, key), rel=1e-4
        )
    assert stock.predict(ours.eval_dataset).predictions.shape[-1] == tiny.VOCABULARY


def test_trls_trainer_is_refused(tmp_path):
    from trl import SFTConfig, SFTTrainer

    rows = Dataset.from_list([{"text": "hello"}])
    with pytest.raises(InputError, match="skip the SCL head"):
        SFTTrainer(
            tiny.model(), SFTConfig(tmp_path, use_cpu=True), train_dataset=rows, processing_class=tiny.tokenizer()
        )


def test_training_goes_on_from_a_checkpoint_with_its_head_and_settings(tmp_path):
    first = trained(tmp_path / "a", hint_dropout=0.25)
    first.save_model()
    second = SCLTrainer(str(tmp_path / "a"), tiny.arguments(tmp_path / "b"), train_dataset=tiny.rows(4))
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())
    assert second.model.config.hint_dropout == 0.25


def test_a_saved_model_generates_with_its_cache(tmp_path):
    trained(tmp_path).save_model()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded(input_ids=tiny.batch()["input_ids"]).cache is not None
    assert json.loads((tmp_path / "generation_config.json").read_text())["use_cache"]


def test_the_head_has_its_own_learning_rate(tmp_path):
    run = trainer(tmp_path, learning_rate=1e-4, head_learning_rate=1e-2, max_steps=1)
    before = {name: weight.detach().clone() for name, weight in run.model.named_parameters()}
    run.train()
    for name, weight in run.model.named_parameters():  # Adam's first step is the learning rate
        assert (weight - before[name]).abs().max().item() == pytest.approx(
            1e-2 if "scl_head" in name else 1e-4, rel=0.01
        )


def test_half_precision_weights_are_trained_in_float32(tmp_path):
    assert trainer(tmp_path, tiny.backbone().bfloat16()).model.dtype == torch.float32


@pytest.mark.parametrize(
    "option",
    [
        {"bf16": True},
        {"activation_checkpointing": True},
        {"bf16": True, "activation_checkpointing": True},
        {"dataloader_num_workers": 1},
        pytest.param({"bf16": True, "torch_compile": True, "activation_checkpointing": True}, marks=pytest.mark.slow),
    ],
)
def test_options_for_speed_and_memory_leave_the_loss_alone(tmp_path, option):
    expected = tiny.logged(trained(tmp_path).state.log_history, "loss")
    tolerance = 0.03 if "bf16" in option else 1e-5
    assert tiny.logged(trained(tmp_path, **option).state.log_history, "loss") == pytest.approx(expected, rel=tolerance)


@pytest.mark.slow
def test_compilation_leaves_the_loss_and_the_saved_model_alone(tmp_path):
    plain, compiled = (trained(tmp_path, torch_compile=on, adam_epsilon=1e-4) for on in (False, True))
    assert tiny.logged(compiled.state.log_history, "loss") == pytest.approx(
        tiny.logged(plain.state.log_history, "loss"), rel=1e-4
    )
    compiled.save_model()
    torch.testing.assert_close(
        tiny.logits(SCLForCausalLM.from_pretrained(tmp_path)), tiny.logits(plain.model), rtol=0, atol=1e-3
    )


def test_a_flattening_collator_and_tokenised_rows_need_no_tokenizer(tmp_path):
    reference = trainer(tmp_path)
    run = SCLTrainer(
        tiny.model(), tiny.arguments(tmp_path), DataCollatorWithFlattening(), list(reference.train_dataset)
    )
    assert run.evaluate(list(reference.eval_dataset))["eval_loss"] == pytest.approx(reference.evaluate()["eval_loss"])
    assert math.isfinite(run.train().training_loss)


def test_packing_leaves_the_label_loss_of_an_epoch_alone(tmp_path):
    settings = {"objective": "supervised", "max_steps": 1, "per_device_train_batch_size": 16, "max_length": 256}
    packed, plain = (trained(tmp_path, packing=packing, **settings) for packing in (True, False))
    assert len(packed.train_dataset) < len(plain.train_dataset) / 2
    assert packed.state.log_history[0]["loss"] == pytest.approx(plain.state.log_history[0]["loss"], rel=1e-5)


def test_a_stream_trains(tmp_path):
    run = trained(tmp_path, rows=Dataset.from_list(tiny.rows(16)).to_iterable_dataset())
    assert len(tiny.logged(run.state.log_history, "label_loss")) == 3


def test_compute_metrics_and_predict_get_hint_free_logits(tmp_path):
    run = trainer(tmp_path)
    output = run.predict(tiny.rows(3))
    logits, labels = torch.tensor(output.predictions), torch.tensor(output.label_ids)
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
    assert output.metrics["test_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_callbacks_see_our_logs(tmp_path):
    seen = []

    class Listener(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.append(logs)

    trained(tmp_path, callbacks=[Listener()])
    assert len(tiny.logged(seen, "consistency_loss")) == 3


def test_stock_training_arguments_are_accepted(tmp_path):
    args = TrainingArguments(tmp_path, max_steps=2, learning_rate=0.5, save_strategy="no")
    run = SCLTrainer(tiny.model(), args, train_dataset=tiny.rows(4), processing_class=tiny.tokenizer())
    assert (run.train().global_step, run.args.learning_rate) == (2, 0.5)


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    run = trainer(tmp_path)
    run.model.scl_head.down.data[0, 0] = math.nan
    with pytest.raises(DivergenceError, match=r"loss is not finite .* step 1"):
        run.train()


def test_a_gradient_that_is_not_finite_stops_the_run_before_the_weights_change(tmp_path):
    run = trainer(tmp_path)
    run.model.scl_head.down.register_hook(lambda gradient: gradient * math.inf)
    with pytest.raises(DivergenceError, match="gradient is not finite"):
        run.train()
    assert all(weight.isfinite().all() for weight in run.model.parameters())


@pytest.mark.parametrize(
    "option",
    [
        {"label_smoothing_factor": 0.1},
        {"average_tokens_across_devices": False},
        {"hint_dropout": 1.5},
        {"objective": "sft"},
    ],
)
def test_options_that_cannot_work_are_refused_by_name(tmp_path, option):
    with pytest.raises(InputError, match=next(iter(option))):
        tiny.arguments(tmp_path, **option)


def test_a_loss_function_of_ones_own_is_refused(tmp_path):
    with pytest.raises(InputError, match="compute_loss_func"):
        SCLTrainer(tiny.model(), tiny.arguments(tmp_path), compute_loss_func=print)


def test_the_models_objective_is_kept_and_a_plain_model_gets_a_head(backbone_folder, tmp_path):
    control = SCLForCausalLM.from_backbone(backbone_folder, objective="supervised")
    assert trainer(tmp_path, control).model.scl_head is None
    assert trainer(tmp_path, SCLForCausalLM.from_pretrained(backbone_folder)).model.config.denoises


def test_trls_config_keeps_its_data_settings(tmp_path):
    from trl import SFTConfig

    args = SCLTrainer(tiny.model(), SFTConfig(tmp_path, max_length=77, packing=True, use_cpu=True)).args
    assert (args.max_length, args.packing, args.assistant_only_loss) == (77, True, None)


def test_an_offloaded_model_gives_its_loss_but_is_not_trained(backbone_folder, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    model = SCLForCausalLM.from_backbone(backbone_folder, device_map=places, offload_folder=tmp_path)
    torch.testing.assert_close(model(**tiny.batch()).loss, tiny.backbone()(**tiny.batch()).loss)
    with pytest.raises(InputError, match="device_map"):
        trainer(tmp_path, model)
