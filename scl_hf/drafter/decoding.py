"""`generate` with a drafter: each round proposes a tree of drafts, and the backbone verifies it in one pass."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput

from scl_hf.compat.prepacked_linear import prepacked_linear
from scl_hf.core import check_denoising_steps
from scl_hf.drafter.backbone import embedder, input_device, same_shape, same_weights
from scl_hf.drafter.choosing import Chooser
from scl_hf.drafter.lean_llama import LeanLlama, is_plain_llama, linear_groups
from scl_hf.drafter.model import Drafter
from scl_hf.drafter.obstacles import obstacle_in_call, obstacle_in_inputs
from scl_hf.drafter.pacing import Pacer, PassTimes
from scl_hf.drafter.proposer import Proposer
from scl_hf.drafter.stock_passes import StockPasses
from scl_hf.drafter.tree import Path, likeliest_chain
from scl_hf.drafter.verifier import Verifier, takes_trees
from scl_hf.errors import InputError

logger = logging.getLogger(__name__)

MIN_TOKENS_TO_PREPACK = 4  # checking the copies takes half a pass

_TIMES: WeakKeyDictionary[Any, PassTimes] = WeakKeyDictionary()
_CHECKED: WeakKeyDictionary[Drafter, WeakSet[Any]] = WeakKeyDictionary()


class _CannotDraft(Exception):
    """Raised before the first pass, so that stock `generate` can start afresh."""


def generate(
    backbone: Any,
    drafter: Drafter,
    inputs: Tensor | None = None,
    *,
    draft_tokens: int | None = None,
    draft_steps: int | None = None,
    **kwargs: Any,
) -> Any:
    """What `backbone.generate(inputs, **kwargs)` returns, in fewer passes. Where drafting cannot work, it is that call.

    Args:
        draft_tokens: verify this many drafts in every pass. By default the number follows the drafter's confidence and
            the measured time of a pass.
        draft_steps: the denoising steps of a draft. By default the drafter's.
    """
    check_denoising_steps(draft_steps)
    if draft_tokens is not None and (not isinstance(draft_tokens, int) or not 0 <= draft_tokens <= 255):
        raise InputError(f"draft_tokens must be a whole number from 0 to 255, not {draft_tokens!r}.")
    kwargs |= {} if inputs is None else {"inputs": inputs}
    try:
        if reason := obstacle_in_call(backbone, kwargs):
            raise _CannotDraft(reason)
        ours = _with_stop_criterion(backbone, kwargs)
        loop = partial(_decode, (drafter, draft_tokens, draft_steps, ours.pop("streamer", None)))
        return backbone.generate(custom_generate=loop, **ours)
    except _CannotDraft as reason:
        logger.debug("Decoding without drafts: %s.", reason)
    return backbone.generate(**kwargs)


def _with_stop_criterion(backbone: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`generate` drops the tokenizer when it is given a loop, and then refuses `stop_strings`."""
    configs = (kwargs.get("generation_config") or GenerationConfig(), backbone.generation_config)
    strings = kwargs.get("stop_strings", configs[0].stop_strings or configs[1].stop_strings)
    if strings is None or kwargs.get("tokenizer") is None:
        return dict(kwargs)
    criteria = [*(kwargs.get("stopping_criteria") or ()), StopStringCriteria(kwargs["tokenizer"], strings)]
    return kwargs | {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}


def _decode(
    settings: tuple[Drafter, int | None, int | None, Any],
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    drafter, draft_tokens, draft_steps, streamer = settings
    config, wants_details = generation_config, bool(generation_config.return_dict_in_generate)
    if reason := obstacle_in_inputs(
        model, input_ids, logits_processor, stopping_criteria, config, streamer, model_kwargs
    ):
        raise _CannotDraft(reason)
    if not _fits(model, drafter.to(input_device(model))):
        raise _CannotDraft("the drafter is for a model of another shape")
    proposer = Proposer(drafter, embedder(model), len(input_ids), draft_steps or drafter.config.denoising_steps)
    chooser = Chooser(
        input_ids, model_kwargs.get("attention_mask"), logits_processor, stopping_criteria, config, streamer
    )
    if streamer is not None:
        streamer.put(input_ids.cpu())
    with (
        torch.no_grad() if wants_details else torch.inference_mode(),
        _passes(model, model_kwargs, drafter, chooser.texts[0].room, own_cache=not wants_details) as passes,
    ):
        _run(Verifier(model, model_kwargs, passes), proposer, chooser, draft_tokens)
    if streamer is not None:
        streamer.end()
    if not wants_details:
        return chooser.sequences()
    return GenerateDecoderOnlyOutput(chooser.sequences(), chooser.scores, chooser.logits, cache=model_kwargs["cache"])


@contextmanager
def _passes(
    model: Any, inputs: dict[str, Any], drafter: Drafter, max_new_tokens: int, own_cache: bool
) -> Iterator[LeanLlama | StockPasses]:
    layers, lean = drafter.config.target_layer_ids, own_cache and takes_trees(model) and is_plain_llama(model)
    with ExitStack() as stack:
        products = {}
        if max_new_tokens >= MIN_TOKENS_TO_PREPACK:
            products = stack.enter_context(prepacked_linear(model, linear_groups(model) if lean else ()))
        yield LeanLlama(model, layers, products) if lean else StockPasses(model, layers, inputs, own_cache)


def _fits(backbone: Any, drafter: Drafter) -> bool:
    fits, checked = same_shape(backbone, drafter), _CHECKED.setdefault(drafter, WeakSet())
    if backbone not in checked and not (fits and same_weights(backbone, drafter)):
        logger.warning(
            "This drafter was trained for other weights. The output is right, but it will be slow. "
            "Train a new one with `scl train drafter`."
        )
    checked.add(backbone)
    return fits


def _run(verifier: Verifier, proposer: Proposer, chooser: Chooser, draft_tokens: int | None) -> None:
    pacer = Pacer(_TIMES.setdefault(verifier.backbone, PassTimes()), verifier.device)
    texts = chooser.texts
    logits, states = verifier.read_prompts(chooser.input_ids)
    chooser.follow(texts, [[()] for _ in texts], logits)
    passed: list[Any] = [range(len(text.padding), chooser.input_ids.shape[1]) for text in texts]
    while live := [index for index, text in enumerate(texts) if not text.ended]:
        proposer.add(texts, states, passed)
        if len(live) < len(texts):
            verifier.select(live)
            texts = [texts[index] for index in live]

        began = time.perf_counter()
        count = pacer.max_drafts(len(texts), verifier.positions.shape[1]) if draft_tokens is None else draft_tokens
        trees: list[list[Path]] = [[()] for _ in texts]
        if drafting := count > 0:
            drafts = proposer.propose(texts, count)
            drafts = drafts if verifier.trees else [likeliest_chain(nodes) for nodes in drafts]
            drafts = [[n for n in nodes if len(n.path) < text.room] for text, nodes in zip(texts, drafts, strict=True)]
            count = pacer.drafts(drafts) if draft_tokens is None else count
            trees = [[node.path for node in nodes[: count + 1]] for nodes in drafts]

        drafted = time.perf_counter()
        logits, states = verifier.verify([t.tokens[-1] for t in texts], [len(t.tokens) - 1 for t in texts], trees)
        passed = chooser.follow(texts, trees, logits)
        verifier.keep(passed)
        if draft_tokens is None:
            tokens = sum(map(len, passed)) / len(texts)
            pacer.record(drafted - began if drafting else None, time.perf_counter() - drafted, tokens)
