import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from scl_hf.cli.main import main
from scl_hf.errors import InputError
from scl_hf.training.recipe import load_recipe
from scl_hf.training.shipped import shipped_recipes
from scl_hf.training.values import convert

BASE = "model_name_or_path: org/model\ndataset_name: rows.jsonl\n"


@pytest.fixture
def load(tmp_path):
    def read(text, *overrides, encoding="utf-8"):
        (tmp_path / "typed.yaml").write_text(BASE + text, encoding=encoding)
        return load_recipe(str(tmp_path / "typed.yaml"), overrides)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_people_type_it_works(load, encoding):
    text = "learning_rate: 2e-5\r\noutput_dir: ~/run\r\nsave_strategy: no\r\nmax_steps: 1e3\r\nrun_name: 1.10\r\n"
    args = load(text + "lr_scheduler_kwargs: {min_lr: 1e-6}\nreport_to: none\n", encoding=encoding).args
    assert (args.learning_rate, args.output_dir) == (2e-5, str(Path.home() / "run"))
    assert (args.save_strategy, args.max_steps, args.run_name) == ("no", 1000, "1.10")
    assert (args.lr_scheduler_kwargs, args.report_to) == ({"min_lr": 1e-6}, [])


def test_the_command_line_wins_in_all_its_spellings(load):
    words = ["--learning-rate=3e-4", "--use_peft", "--lora_target_modules", "q_proj", "v_proj", "--max_steps", "-1"]
    recipe = load("learning_rate: 1\nmax_steps: 5\nbf16: true\n", *words, "--bf16", "false", "--max_length", "null")
    assert (recipe.args.learning_rate, recipe.args.max_steps, recipe.args.bf16) == (3e-4, -1, False)
    assert recipe.args.max_length is None
    assert recipe.peft.config().target_modules == {"q_proj", "v_proj"}


@given(st.floats(1e-12, 1e6), st.sampled_from(["{!r}", "{:.17e}", "{:.17E}", " {!r} "]))
def test_numbers_survive_any_spelling(number, spelling):
    assert convert(spelling.format(number), float | None) == number


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "lerning_rate is not a recipe key. Did you mean learning_rate?"),
        ("Learning_Rate: 1", "Did you mean learning_rate?"),
        ("learning_rate: 0,001", "learning_rate is '0,001', but must be a number"),
        ("learning_rate:", "learning_rate is None, but must be a number"),
        ("max_steps: 2.5", "must be a whole number"),
        ("lr_scheduler_kwargs: steep", "must be a mapping"),
        ("use_peft: maybe", "must be true or false"),
        ("dtype: half", "must be one of float32"),
        ("seed: 1\nseed: 2", "line 4: seed is given twice"),
        ("\tseed: 1", "line 3"),
        ("seed: !!python/object/apply:os.getpid []", "line 3"),
        ("lora_r: 8", "use_peft is not"),
        ("loss_type: dft", "loss_type can only be nll"),
        ("task: speech", "There is no task 'speech'"),
        ("task: os:getpid", "must be a subclass of scl_hf.Task"),
        ("lr_scheduler_type: cosinus", "cosinus"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(InputError) as error:
        load(text)
    assert message in str(error.value)


def test_all_the_problems_of_a_recipe_come_in_one_message(load):
    with pytest.raises(InputError) as error:
        load("lerning_rate: 1\nmax_steps: many\nloss_type: dft\nlora_r: 8", "--epochs", "3", "--optim", "adam")
    first, *problems = str(error.value).splitlines()
    assert first == "There are 6 problems:"
    for key in ("lerning_rate", "max_steps", "loss_type", "lora_r", "epochs", "optim"):
        assert sum(f": {key} " in problem for problem in problems) == 1


def test_null_gives_a_key_its_default(load):
    recipe = load("sample_prompts: [Hello]\nseed: 7\n", "--sample_prompts", "null", "--seed", "null")
    assert (recipe.options.sample_prompts, recipe.args.seed) == ([], 42)


def test_a_misspelt_option_is_one_line_with_a_suggestion(recipe):
    with pytest.raises(SystemExit, match=r"^scl: the command line: hint_droput .* Did you mean hint_dropout\?$"):
        main(["train", recipe, "--hint_droput", "0.1"])


@pytest.mark.parametrize("name", [name for name, path in shipped_recipes().items() if "task:" not in path.read_text()])
def test_every_shipped_recipe_runs_with_only_the_model_the_data_and_the_steps_overridden(
    name, recipe, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    tiny_ones = yaml.safe_load(Path(recipe).read_text())
    rows = tmp_path / "rows.jsonl"
    rows.write_text(rows.read_text() * 3)
    overrides = [f"--{key}={tiny_ones[key]}" for key in ("model_name_or_path", "dataset_name")]
    overrides += ["--dataset_config=null"] if "dataset_config" in shipped_recipes()[name].read_text() else []
    overrides += ["--drafter_kwargs={max_steps: 1, max_examples: 2, max_new_tokens: 2, max_eval_prompts: 2}"]
    main(["train", name, *overrides, "--max_steps", "2"])
    assert (tmp_path / "runs" / name / "drafter").exists() != name.endswith(("paper", "supervised"))
    assert json.loads((tmp_path / "runs" / name / "trainer_state.json").read_text())["global_step"] == 2


def test_the_papers_recipe_has_the_papers_settings():
    args = load_recipe("llama2-7b-alpaca-paper").args
    assert (args.hint_dropout, args.label_passes, args.start_from_noise, args.denoising_steps) == (0, 2, True, 5)


def test_a_typical_trl_recipe_trains(backbone_folder, tmp_path):
    chats = [
        [{"role": "user", "content": f"Count to {n}"}, {"role": "assistant", "content": "1 " * n}] for n in range(1, 30)
    ]
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant] {% endif %}"
    (tmp_path / "chat.jinja").write_text(template)
    (tmp_path / "sft.yaml").write_text(f"""
        model_name_or_path: {backbone_folder}
        model_revision: main
        torch_dtype: float32
        attn_implementation: sdpa
        use_peft: true
        lora_r: 4
        lora_target_modules: [q_proj, v_proj]
        lora_task_type: CAUSAL_LM
        dataset_name: {tmp_path}/chats.json
        dataset_num_proc: 1
        chat_template_path: {tmp_path}/chat.jinja
        packing: true
        padding_free: true
        assistant_only_loss: true
        completion_only_loss: true
        max_seq_length: 256
        learning_rate: 2e-4
        warmup_ratio: 0.03
        lr_scheduler_type: cosine_with_min_lr
        lr_scheduler_kwargs:
          min_lr_rate: 0.1
        gradient_checkpointing: true
        gradient_checkpointing_kwargs:
          use_reentrant: false
        num_train_epochs: 1
        eval_strategy: 'no'
        report_to: []
        output_dir: {tmp_path}/out
    """)
    main(["train", str(tmp_path / "sft.yaml")])
    assert (tmp_path / "out" / "chat_template.jinja").read_text().endswith(template)
    assert set(json.loads((tmp_path / "out" / "adapter_config.json").read_text())["target_modules"]) == {
        "q_proj",
        "v_proj",
    }
