"""Understanding the keys of a recipe that was written for TRL."""

from scl_hf.training.keys import Given

RENAMED_TRL_KEYS = {"max_seq_length": "max_length", "streaming": "dataset_streaming", "torch_dtype": "dtype"}
# Keys for what is not a choice here, each with the values that ask for nothing else. None stands for any.
FIXED_TRL_KEYS: dict[str, tuple[str, ...] | None] = {
    "activation_offloading": ("false",),
    "dataset_kwargs": ("null", "none", "{}"),
    "eval_packing": None,
    "ignore_bias_buffers": ("false",),
    "lora_task_type": ("causal_lm",),
    "loss_type": ("nll", "chunked_nll"),
    "pad_to_multiple_of": None,
    "pad_token": None,
    "padding_free": None,
    "remove_unused_columns": None,
    "shuffle_dataset": None,
    "truncation_mode": ("keep_start",),
}


def translate_keys(given: Given) -> tuple[Given, list[str]]:
    """The keys under our names, and a message for each that asks for what we do not do."""
    ours, problems = {}, []
    for key, (value, place) in given.items():
        if key not in FIXED_TRL_KEYS:
            ours[RENAMED_TRL_KEYS.get(key, key)] = (value, place)
        elif (allowed := FIXED_TRL_KEYS[key]) and str(value).lower() not in allowed:
            problems.append(f"{place}: {key} can only be {allowed[0]} here, not {value}. Remove it.")
    return ours, problems
