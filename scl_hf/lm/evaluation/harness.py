"""lm-eval's Hugging Face model, made to share each task's few-shot prefix and to project only scored positions."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from peft import PeftModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers import GenerationConfig

from scl_hf.compat.lm_eval_model import TokenLevelHFLM, TokenRequest
from scl_hf.lm.batch_generation import generate_all
from scl_hf.lm.batching import similar_lengths
from scl_hf.lm.evaluation.prefix import SharedPrefix

# Roughly how many tokens take as long as starting one more forward pass. A batch may hold that much padding a pass.
PASS_IN_TOKENS = {"cpu": 32, "accelerator": 512}
_GREEDY_KEYS = {"do_sample", "temperature", "until", "max_gen_toks"}


class SharingLM(TokenLevelHFLM):
    """For an `SCLForCausalLM`, with or without a head or an adapter. Prompts, cuts and stops stay lm-eval's."""

    def __init__(self, model: Any, tokenizer: Any, batch_size: int, denoising_steps: int) -> None:
        super().__init__(model, backend="causal", tokenizer=tokenizer, batch_size=batch_size)
        # A task says how it decodes. A penalty or a sampler that the model brings would change its answers unseen.
        kept = ("bos_token_id", "eos_token_id", "pad_token_id", "cache_implementation")
        model.backbone.generation_config = GenerationConfig(**{k: getattr(model.generation_config, k) for k in kept})
        # Drafting shares no prefix, which saves more on a benchmark's long prompts and short answers.
        (model.get_base_model() if isinstance(model, PeftModel) else model).drafter = None
        self.denoising_steps = denoising_steps
        self._progress = tqdm(disable=True)
        # Off the fast path, a cache may hold more than keys and values, and left padding may reach the state.
        self._attends_only = model.runner.packing_obstacle is None
        # LongRoPE picks its frequencies by the length of the whole input, so a prefix has no keys of its own.
        self._shares = self._attends_only and "longrope" not in str(
            getattr(model.config.get_text_config(), "rope_parameters", "")
        )

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        return self._task_by_task(requests, self._generate, disable_tqdm)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return self._task_by_task(requests, partial(super().loglikelihood, disable_tqdm=True), disable_tqdm)

    def _task_by_task(self, requests: list[Any], answer: Callable[[list[Any]], list[Any]], quiet: bool) -> list[Any]:
        tasks = defaultdict(list)
        answers: dict[int, Any] = {}
        for index, request in enumerate(requests):
            settings = repr(request.args[1]) if request.request_type == "generate_until" else None
            tasks[request.task_name, settings].append(index)
        with tqdm(total=len(requests), desc="Answering", disable=quiet or None) as self._progress:
            for indices in tasks.values():
                answers.update(zip(indices, answer([requests[index] for index in indices]), strict=True))
        return [answers[index] for index in range(len(requests))]

    def _shared_prefix(self, sequences: Sequence[Sequence[int]], longest: int) -> SharedPrefix:
        return SharedPrefix(self.model, sequences, min(longest, self.max_length) if self._shares else 0)

    def _batches(self, sequences: Sequence[Sequence[int]], passes: int) -> Iterator[list[int]]:
        padding = passes * PASS_IN_TOKENS["cpu" if self.device.type == "cpu" else "accelerator"]
        return similar_lengths(
            [min(len(sequence), self.max_length) for sequence in sequences], self.batch_size, padding
        )

    def _generate(self, requests: list[Any]) -> list[str]:
        """All `requests` have the same settings."""
        settings = normalize_gen_kwargs(requests[0].args[1], self.max_gen_toks)
        new_tokens = settings["max_gen_toks"]
        greedy = settings.keys() <= _GREEDY_KEYS and not settings["do_sample"] and 0 < new_tokens < self.max_length
        if greedy and self._shares and self.denoising_steps == 1 and not self.model.config.start_from_noise:
            return self._without_padding(requests, new_tokens, settings["until"])
        return self._in_batches(requests, new_tokens)

    def _without_padding(self, requests: list[Any], new_tokens: int, until: list[str]) -> list[str]:
        """As `scl predict` answers: each finished sequence gives its place, with the prefix in it, to the next."""
        stops = handle_stop_sequences(until, eos=self.tok_decode(self.eot_token_id, skip_special_tokens=False))
        window = 2 + max(len(self.tok_encode(stop, add_special_tokens=False)) for stop in stops)  # as in lm-eval

        def is_over(tokens: list[int]) -> bool:
            text = self.tok_decode(tokens[-window:], skip_special_tokens=False)
            return any(stop in text for stop in stops)

        room = self.max_length - new_tokens
        prompts = [self.tok_batch_encode([each.args[0]], left_truncate_len=room)[0][0].tolist() for each in requests]
        answers = {}
        for index, tokens in generate_all(
            self.model, prompts, new_tokens, self.batch_size, denoising_steps=1, is_over=is_over
        ):
            answers[index] = postprocess_generated_text(self.tok_decode(tokens), stops, None)
            self.cache_hook.add_partial("generate_until", requests[index].args, answers[index])
            self._progress.update()
        return [answers[index] for index in range(len(requests))]

    def _in_batches(self, requests: list[Any], new_tokens: int) -> list[str]:
        prompts = [self.tok_encode(request.args[0]) for request in requests]
        self._prefix = self._shared_prefix(prompts, min(map(len, prompts)) - 1)
        answers: dict[int, str] = {}
        for batch in self._batches(prompts, passes=new_tokens):
            replies = super().generate_until([requests[index] for index in batch], disable_tqdm=True)
            answers.update(zip(batch, replies, strict=True))
            self._progress.update(len(batch))
        del self._prefix
        return [answers[index] for index in range(len(requests))]

    def generation_arguments(self, input_ids: Tensor, settings: dict[str, Any]) -> dict[str, Any]:
        defaults = self.model.generation_config
        # Transformers repeats the sequences for these, but not a cache that it is given.
        repeats = (settings.get(name, getattr(defaults, name)) for name in ("num_beams", "num_return_sequences"))
        if self._attends_only and all(count in (None, 1) for count in repeats):
            cache = self._prefix.cache_for(input_ids, settings["attention_mask"], fresh=1)
            settings |= {"cache": cache, "cache_implementation": None}
        return settings | {"denoising_steps": self.denoising_steps}

    def score_continuations(self, requests: Sequence[TokenRequest], **kwargs: Any) -> list[tuple[float, bool]]:
        """Requests that feed the model the same tokens, as one-token options do, share a sequence."""
        requests_of = defaultdict(list)
        for index, (_text, context, continuation) in enumerate(requests):
            if not context or not 0 < len(continuation) <= self.max_length:
                raise ValueError(f"Cannot score {len(continuation)} tokens after {len(context)}: {_text!r:.200}")
            requests_of[tuple((context + continuation)[-self.max_length - 1 : -1])].append(index)
        sequences = list(requests_of)
        scored = [max(len(requests[index][2]) for index in requests_of[sequence]) for sequence in sequences]
        prefix = self._shared_prefix(
            sequences, min(len(sequence) - count for sequence, count in zip(sequences, scored, strict=True))
        )

        answers = {}
        for batch in self._batches(sequences, passes=1):
            results = self._log_probabilities([sequences[i] for i in batch], [scored[i] for i in batch], prefix)
            for number, log_probabilities in zip(batch, results, strict=True):
                for index in requests_of[sequences[number]]:
                    text, _context, continuation = requests[index]
                    answers[index] = _score_continuation(log_probabilities[-len(continuation) :], continuation)
                    if text is not None:  # the windows of a rolling request have none
                        self.cache_hook.add_partial("loglikelihood", text, answers[index])
                        self._progress.update()
        return [answers[index] for index in range(len(requests))]

    @torch.no_grad()
    def _log_probabilities(
        self, sequences: Sequence[Sequence[int]], scored: list[int], prefix: SharedPrefix
    ) -> Iterator[Tensor]:
        """For each sequence, the hint-free distributions at its last `scored` positions: [scored, vocabulary]."""
        tensors = [torch.tensor(sequence, device=self.device) for sequence in sequences]
        logits = self._after_prefix(tensors, scored, prefix) if self._attends_only else self._whole(tensors, scored)
        return (part.log_softmax(-1, dtype=torch.float32) for part in logits.split(scored))

    def _whole(self, tensors: list[Tensor], scored: list[int]) -> Any:
        """Padded on the right, where no scored position sees it, and with no cache."""
        states, _ = self.model.runner.hidden_states(input_ids=pad_sequence(tensors, batch_first=True), use_cache=False)
        last = [state[: len(ids)][-count:] for state, ids, count in zip(states, tensors, scored, strict=True)]
        return self.model.project(self.model.denoise(torch.cat(last)))

    def _after_prefix(self, tensors: list[Tensor], scored: list[int], prefix: SharedPrefix) -> Any:
        input_ids, mask = (
            pad_sequence(part, batch_first=True, padding_side="left")
            for part in (tensors, [torch.ones_like(sequence) for sequence in tensors])
        )
        cache = prefix.cache_for(input_ids, mask, fresh=max(scored))
        start = cache.get_seq_length()
        from_end = torch.arange(input_ids.shape[1] - start, 0, -1, device=self.device)
        return self.model(
            input_ids=input_ids[:, start:],
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, start:],
            cache=cache,
            use_cache=True,
            logits_to_keep=from_end <= torch.tensor(scored, device=self.device)[:, None],
        ).logits


def _score_continuation(log_probabilities: Tensor, continuation: list[int]) -> tuple[float, bool]:
    """The continuation's log-likelihood, and whether greedy decoding gives it."""
    tokens = torch.tensor(continuation, device=log_probabilities.device)
    return float(log_probabilities.gather(1, tokens[:, None]).sum()), bool(
        (log_probabilities.argmax(1) == tokens).all()
    )
