"""Finding recipes, also among those that ship with the package."""

from pathlib import Path

from scl_hf.errors import InputError

_PACKAGE = Path(__file__).parents[1]
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"  # wheel or checkout


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}


def find_recipe(name: str) -> Path:
    path, shipped = Path(name).expanduser(), shipped_recipes()
    if path.is_file():
        return path
    if name.removesuffix(".yaml") in shipped:
        return shipped[name.removesuffix(".yaml")]
    raise InputError(f"{name} is neither a file nor a shipped recipe. Those are: {', '.join(shipped)}.")
