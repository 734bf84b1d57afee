"""Where the benchmarks' files are: in a data folder, or at their public sources."""

from pathlib import Path

from scl_hf.errors import InputError

PUBLIC = {
    "mmlu": "hf://datasets/cais/mmlu",
    "bbh": "https://raw.githubusercontent.com/suzgunmirac/BIG-Bench-Hard/9ee07bd481feebf959a6b59d61ea57bdcf30964d/bbh",
    "crass": "https://raw.githubusercontent.com/apergo-ai/CRASS-data-set/main",
}
CRASS_TABLE = "CRASS_FTM_main_data_set.csv"
CRASS_SHOTS = "fewshot.jsonl"


def find_file(benchmark: str, name: str, data_dir: str | None) -> str:
    """The local path of one of a benchmark's files. With no `data_dir` it is downloaded, once."""
    if data_dir is None:
        return _download(f"{PUBLIC[benchmark]}/{name}")
    path = Path(data_dir, benchmark, name).expanduser()
    if not path.is_file():
        raise InputError(f"{path} does not exist. Add it, or leave out --data_dir to use the public source.")
    return str(path)


def find_crass(data_dir: str | None) -> tuple[str, str | None]:
    """The table of questions, which may have any name if it is the only one, and the file of shots if there is one."""
    if data_dir is None:
        return find_file("crass", CRASS_TABLE, None), None
    folder = Path(data_dir, "crass").expanduser()
    tables = sorted(path.name for path in folder.glob("[!.]*.[cC][sS][vV]"))
    if len(tables) > 1 and CRASS_TABLE not in tables:
        raise InputError(f"{folder} holds {', '.join(tables)}. Keep one, or name the right one {CRASS_TABLE}.")
    table = find_file("crass", tables[0] if len(tables) == 1 else CRASS_TABLE, data_dir)
    return table, str(folder / CRASS_SHOTS) if (folder / CRASS_SHOTS).exists() else None


def _download(url: str) -> str:
    from datasets import DownloadManager

    try:
        return str(DownloadManager().download(url))
    except Exception as error:  # each protocol's client has errors of its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"{url} cannot be downloaded ({cause}). Fetch the data and pass --data_dir.") from error
