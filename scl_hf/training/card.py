"""The model card."""

import os
import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from scl_hf.training.paths import without_credentials, without_home

SHOWN_ARGUMENTS = ("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "bf16", "seed")


def model_card(trainer: Any, repo_id: str, datasets: list[str], metadata: dict[str, Any]) -> str:
    """Names and values that came from the user appear only inside code blocks, where they stay text."""
    model, args = trainer.scl_model, trainer.args
    own_metadata, usage = trainer.task.card(model, repo_id)
    tag, method = trainer.method()
    base = getattr(model.config, "backbone_name", model.config.name_or_path) or None
    adapter = getattr(trainer.model, "active_peft_config", None)
    front = {
        "library_name": "peft" if adapter else "transformers",
        "base_model": base if base and _on_hub(base) else None,
        "datasets": [name for name in datasets if _on_hub(name)] or None,
        **own_metadata,
        **metadata,
        "tags": ["scl-hf", tag, *metadata.get("tags", [])],
    }
    origin = {"base model": base and _public(base), "data": [_public(name) for name in datasets]}
    arguments = args.to_dict()
    settings = {
        **({"objective": tag} if tag == "supervised" else trainer.settings()),
        **{name: arguments[name] for name in SHOWN_ARGUMENTS},
        "examples_a_step": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        "steps": trainer.state.global_step,
        **{name: getattr(adapter, name) for name in ("r", "lora_alpha", "lora_dropout") if hasattr(adapter, name)},
    }
    evaluations = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    results = {
        name: round(value, 4)
        for name, value in (evaluations[-1] if evaluations else {}).items()
        if name.startswith("eval_") and not name.endswith(("_second", "_runtime", "_time"))
    }
    parts = [
        f"---\n{ModelCardData(**front).to_yaml()}\n---",
        f"# {'An adapter' if adapter else 'A model'} trained with {method}",
        "Trained with scl-hf, from:",
        _block("yaml", _yaml({name: value or "not recorded" for name, value in origin.items()})),
        "## Use" + ("\n\nWith the scl-hf package installed:" if re.search("scl_hf|trust_remote_code", usage) else ""),
        _block("python", usage),
        "## Results",
        f"On held-out data, with no hint of the label:\n\n{_block('yaml', _yaml(results))}"
        if results
        else "Not evaluated.",
        "## Settings",
        _block("yaml", _yaml(settings)),
    ]
    return "\n\n".join(parts) + "\n"


def _on_hub(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not os.path.exists(name)


def _public(name: str) -> str:
    """A hub id as it is; of a local path, only the last part."""
    return name if _on_hub(name) else Path(without_credentials(without_home(name))).name


def _yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True).strip()


def _block(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
