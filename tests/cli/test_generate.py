import io

import pytest

from scl_hf.cli.main import main
from scl_hf.lm import inference
from tests import tiny

ANSWERS = {"Hi": "Hello!", "Bye": "See you."}


@pytest.fixture(scope="module", params=["full", "lora"])
def model(request, tmp_path_factory, backbone_folder):
    """A model that has learned one chat by heart."""
    folder = tmp_path_factory.mktemp("chat")
    turns = [
        [{"role": "user", "content": ask}, {"role": "assistant", "content": reply}] for ask, reply in ANSWERS.items()
    ]
    rows = tiny.write_rows(folder / "rows.jsonl", [{"messages": turns[0] + turns[1]}] * 4)
    words = ["--model_name_or_path", backbone_folder, "--dataset_name", rows, "--eval_size=0", "--eval_on_start=false"]
    words += ["--max_steps=60", "--learning_rate=1e-2", "--head_learning_rate=1e-2", "--sample_prompts=[]"]
    main(
        [
            "train",
            "quickstart",
            "--train_drafter=false",
            *words,
            f"--use_peft={request.param == 'lora'}",
            "--output_dir",
            str(folder / "out"),
        ]
    )
    return str(folder / "out")


@pytest.mark.parametrize("steps", ["1", "5"])
def test_the_model_answers_in_its_trained_format_and_stops(model, steps, capsys):
    main(["generate", model, "--prompt", "Hi", "--denoising_steps", steps])
    assert capsys.readouterr().out == "Hello!\n"


def test_without_a_prompt_it_chats_and_keeps_the_history(model, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nBye\n"))
    main(["generate", model])
    assert capsys.readouterr().out == "Hello!\nSee you.\n"


def test_a_plain_model_samples_repeatably(backbone_folder, capsys):
    outputs = []
    for seed in "112":
        main(
            [
                "generate",
                backbone_folder,
                "--prompt",
                "Hi",
                "--temperature",
                "1",
                "--max_new_tokens",
                "20",
                "--seed",
                seed,
            ]
        )
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] != outputs[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--denoising_steps", "0"], "from 1 to 1000"),
        (["--denoising_steps", "5"], "not trained with hints"),
        (["--top_p", "0.5"], "needs a --temperature"),
        (["--prompt", "x" * 5000], "5001 tokens"),
    ],
)
def test_a_bad_option_is_one_line(backbone_folder, words, message):
    with pytest.raises(SystemExit, match=message):
        main(["generate", backbone_folder, "--prompt", "Hi", *words])


def test_a_missing_folder_is_one_line(tmp_path):
    with pytest.raises(SystemExit, match="is not a folder"):
        main(["generate", str(tmp_path / "absent"), "--prompt", "Hi"])


@pytest.mark.parametrize(
    ("fast", "asked", "expected"), [(1, None, "bf"), (0, None, "float32"), (1, "float32", "float32")]
)
def test_it_runs_in_bf16_where_that_is_fast_unless_told_otherwise(backbone_folder, monkeypatch, fast, asked, expected):
    monkeypatch.setattr(inference, "has_fast_bf16", lambda device: fast)
    assert str(inference.load_for_inference(backbone_folder, asked)[0].dtype).startswith(f"torch.{expected}")
