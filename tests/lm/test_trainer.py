"""What scripts that were written for TRL's `SFTTrainer` pass."""

import pytest
import transformers
from datasets import Dataset
from peft import LoraConfig
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as TRLCollator

from scl_hf import SCLTrainer, SCLTrainingArguments
from scl_hf.errors import InputError
from tests import tiny

PAIRS = [{"question": f"{n}+{n}", "answer": "1" * n} for n in range(1, 9)]


def as_text(example):
    return f"Q: {example['question']} A: {example['answer']}"


def test_the_arguments_take_older_and_trls_names(tmp_path):
    args = SCLTrainingArguments(
        str(tmp_path),
        max_seq_length=77,
        warmup_ratio=0.1,
        gradient_checkpointing=True,
        evaluation_strategy="epoch",
        torch_dtype="float32",
        use_liger_kernel=True,
        padding_free=True,
        remove_unused_columns=True,
        overwrite_output_dir=True,
        loss_type="nll",
    )
    assert (args.max_length, args.warmup_steps, args.activation_checkpointing) == (77, 0.1, True)
    assert (args.eval_strategy, args.model_init_kwargs, args.use_liger_kernel) == ("epoch", {"dtype": "float32"}, False)


def test_all_bad_arguments_are_named_at_once():
    with pytest.raises(InputError, match=r"(?s)2 problems.*loss_type can only be nll.*Did you mean max_length"):
        SCLTrainingArguments(loss_type="dft", max_lenght=5)


def test_the_trainer_takes_the_keywords_of_an_older_sft_trainer(tmp_path):
    texts = [{"body": "x" * 30}]
    keywords = {"tokenizer": tiny.tokenizer(), "max_seq_length": 20, "dataset_text_field": "body"}
    trainer = SCLTrainer(tiny.backbone(), tiny.arguments(tmp_path), train_dataset=texts, **keywords)
    assert max(len(example["input_ids"]) for example in trainer.train_dataset) == 20
    assert trainer.args.learning_rate == 1e-2
    with pytest.raises(InputError, match="Did you mean packing"):
        SCLTrainer(tiny.backbone(), tiny.arguments(tmp_path), pakcing=True)


@pytest.mark.parametrize("kind", [list, Dataset.from_list, lambda rows: Dataset.from_list(rows).to_iterable_dataset()])
def test_formatting_func_gives_the_text_of_training_and_of_evaluation(kind, backbone_folder, tmp_path):
    texts = [{"text": as_text(pair)} for pair in PAIRS]
    plain = SCLTrainer(backbone_folder, tiny.arguments(tmp_path), None, texts, texts)
    trainer = SCLTrainer(backbone_folder, tiny.arguments(tmp_path), None, kind(PAIRS), PAIRS, formatting_func=as_text)
    assert [list(x["input_ids"]) for x in trainer.train_dataset] == [list(x["input_ids"]) for x in plain.train_dataset]
    expected = plain.evaluate()["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate(PAIRS)["eval_loss"] == pytest.approx(expected)


def test_an_example_that_is_marked_bad_stays_out_under_formatting_func(backbone_folder, tmp_path):
    marked = [pair | {"label": number < 3} for number, pair in enumerate(PAIRS)]
    trainer = SCLTrainer(backbone_folder, tiny.arguments(tmp_path), None, marked, formatting_func=as_text)
    texts = [trainer.processing_class.decode(x["input_ids"], skip_special_tokens=True) for x in trainer.train_dataset]
    assert texts == list(map(as_text, PAIRS[:3]))


@pytest.mark.parametrize("batched", [lambda rows: ["a", "b"], lambda rows: [rows["answer"][n] for n in range(3)]])
def test_a_formatting_func_for_whole_batches_is_refused(batched, backbone_folder, tmp_path):
    with pytest.raises(InputError, match="one example at a time"):
        SCLTrainer(backbone_folder, tiny.arguments(tmp_path), None, PAIRS, formatting_func=batched)


def test_quantization_config_loads_a_named_model_in_4_bits(backbone_folder, tmp_path):
    keywords = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "peft_config": LoraConfig()}
    trainer = SCLTrainer(backbone_folder, tiny.arguments(tmp_path, max_steps=1), None, tiny.rows(4), **keywords)
    assert any(type(module).__name__ == "Linear4bit" for module in trainer.model.modules())
    trainer.train()
    trainer.save_model()
    with pytest.raises(InputError, match="already loaded"):
        SCLTrainer(tiny.backbone(), tiny.arguments(tmp_path), **keywords)


COLLATORS = {
    "seq2seq": (transformers.DataCollatorForSeq2Seq, None),
    "flattening": (lambda tokenizer: transformers.DataCollatorWithFlattening(), None),
    "trl": (lambda tokenizer: TRLCollator(tokenizer.pad_token_id), None),
    "language modeling": (
        lambda tokenizer: transformers.DataCollatorForLanguageModeling(tokenizer, False),
        "Leave out",
    ),
    "padding": (transformers.DataCollatorWithPadding, "differ in length"),
    "default": (lambda tokenizer: transformers.default_data_collator, "differ in length"),
}


@pytest.mark.parametrize("name", COLLATORS)
def test_a_stock_collator_gives_our_loss_or_is_refused(name, tmp_path):
    (make, refusal), tokenizer = COLLATORS[name], tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token

    def losses(collator):
        args = tiny.arguments(tmp_path, objective="supervised", max_steps=2)
        trainer = SCLTrainer(tiny.backbone(), args, collator, tiny.rows(8), None, tokenizer)
        trainer.train()
        return tiny.logged(trainer.state.log_history, "loss")

    if refusal:
        with pytest.raises(InputError, match=refusal):
            losses(make(tokenizer))
    else:
        assert losses(make(tokenizer)) == pytest.approx(losses(None), rel=1e-4)


def test_a_collator_that_would_learn_the_prompts_is_refused(tmp_path):
    tokenizer, rows = tiny.tokenizer(), [{"prompt": f"{n}=", "completion": f"{n}"} for n in range(4)]
    tokenizer.pad_token = tokenizer.eos_token
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    with pytest.raises(InputError, match="would replace the labels"):
        SCLTrainer(tiny.backbone(), tiny.arguments(tmp_path), collator, rows, None, tokenizer)


def test_neftune_noise_is_uniform_within_the_papers_bound_for_each_examples_own_length():
    model, batch, seen = tiny.model().train(), tiny.batch((40, 10)), []
    batch["input_ids"][1, :5] = batch["input_ids"][0, :5]
    model(**batch, loss_only=True)  # the checks at wrapping run first
    model.model.layers[0].register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0][0].detach()))
    model(**batch, loss_only=True, neftune_noise_alpha=5.0)
    tokens = batch["input_ids"][batch["attention_mask"].bool()][:-1]  # the last predicts nothing
    noise = seen[-1] - model.get_input_embeddings()(tokens)
    for part, length in zip(noise.split([40, 9]), (40, 10), strict=True):
        scaled = part * (length * 32) ** 0.5 / 5
        assert 0.95 < scaled.abs().max() <= 1.0001
        assert (scaled.mean().item(), scaled.var().item()) == pytest.approx((0, 1 / 3), abs=0.07)


def test_neftune_changes_training_alone_and_not_with_the_batching(tmp_path):
    def run(**keys):
        args = tiny.arguments(tmp_path, objective="supervised", max_steps=1, **keys)
        trainer = SCLTrainer(tiny.backbone(), args, None, tiny.rows(4), tiny.rows(4), tiny.tokenizer())
        return trainer.evaluate()["eval_loss"], trainer.train().training_loss

    plain, noisy = run(), run(neftune_noise_alpha=15)
    assert noisy[0] == plain[0]
    assert abs(noisy[1] - plain[1]) > 1e-3
    accumulated = run(neftune_noise_alpha=15, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    assert accumulated[1] == pytest.approx(noisy[1], rel=1e-5)
