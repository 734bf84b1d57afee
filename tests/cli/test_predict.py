from pathlib import Path

from scl_hf.cli.main import main
from tests import small


def test_a_large_image_gets_no_warning_of_an_attack(tmp_path, monkeypatch, recwarn):
    model, image = Path(__file__).parents[1] / "stored/format-1/tcssl-checkpoint", small.an_input("tcssl", tmp_path)
    monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", 2_000)  # it warns up to twice as many
    main(["predict", str(model), str(image), "--output_dir", str(tmp_path)])
    assert not [warning for warning in recwarn if "Bomb" in warning.category.__name__]
