"""A Llama-style language model with a denoising head."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    Cache,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep

from scl_hf.core import GaussianNoise, Hint, denoising_times, fold, fresh_keys
from scl_hf.errors import InputError
from scl_hf.lm import loading
from scl_hf.lm.config import SCLConfig
from scl_hf.lm.decoding import Denoising
from scl_hf.lm.fast.compilation import compile_layers
from scl_hf.lm.fast.documents import Documents, learned_tokens
from scl_hf.lm.fast.lean_layers import lean_layers
from scl_hf.lm.fast.loss import TokenScores, VocabularyProjection, soft_cap
from scl_hf.lm.head import DenoisingHead
from scl_hf.lm.teacher_forcing import token_cases
from scl_hf.training.model import DiagnosticCase, SCLPreTrainedModel, Totals, mean_loss, term_totals
from scl_hf.training.sharding import gathered

CENTRE_SAMPLE = 512  # embeddings whose mean stands for the whole vocabulary's


@dataclass
class SCLCausalLMOutput(CausalLMOutputWithPast):
    """`loss` is the SCL objective in training mode and the hint-free NLL otherwise. `logits` never see a label."""

    totals: Totals | None = None


class SCLForCausalLM(SCLPreTrainedModel, GenerationMixin):
    """The backbone's decoder and `lm_head`, under their usual names, with `scl_head` before the final norm."""

    config: SCLConfig
    task = "causal_lm"
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}
    # The backbone makes its own checks.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _can_compile_fullgraph = True

    def __init__(self, config: SCLConfig, backbone: PreTrainedModel | None = None) -> None:
        """Build a random model, or share the weights of `backbone`. Most callers want `from_backbone`."""
        super().__init__(config)
        self.scl_head: DenoisingHead | None = None
        if backbone is None:
            self.model = AutoModel.from_config(config.text_config)
            self.lm_head = VocabularyProjection(config.hidden_size, config.vocab_size, bias=False)
            self.scl_head = DenoisingHead(config) if config.has_head else None
            self.post_init()
        else:
            self.model = backbone.model
            self.set_output_embeddings(backbone.lm_head)
            with torch.device("meta"):  # there `post_init` initialises no weights
                self.post_init()

    @classmethod
    def from_backbone(cls, backbone: str | os.PathLike[str] | nn.Module, **kwargs: Any) -> "SCLForCausalLM":
        """Add a head to a hub id, a folder or a loaded model. An SCL model keeps the head that it has.

        Fields of `SCLConfig` go to the config, and other arguments to `from_pretrained`. Weights load in float32
        unless `dtype` says otherwise, because small updates vanish in bf16.
        """
        model: SCLForCausalLM = loading.from_backbone(cls, backbone, **kwargs)
        return model

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
        """Load an SCL checkpoint, an adapter (as a PEFT model), or a plain model (with no head)."""
        return loading.from_pretrained(cls, super().from_pretrained, pretrained_model_name_or_path, **kwargs)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, DenoisingHead):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def set_output_embeddings(self, lm_head: nn.Linear) -> None:
        lm_head.__class__ = VocabularyProjection  # in place, which keeps its ties, shards and device hooks
        if hasattr(lm_head, "_old_forward"):  # where accelerate's hook keeps the method that it wraps
            vars(lm_head)["_old_forward"] = MethodType(VocabularyProjection.forward, lm_head)
        self.lm_head = lm_head  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward" and "fused_lm_head" in inspect.signature(value, follow_wrapped=False).parameters:
            raise InputError(
                "TRL's trainers go from the backbone straight to lm_head, which would skip the SCL head. "
                "Use SCLTrainer, or give TRL the stock model that `scl export` writes."
            )
        super().__setattr__(name, value)

    def set_objective(self, objective: str) -> None:
        """SCL needs a head. The supervised control drops an untrained one, and gives a trained one no hints."""
        super().set_objective(objective)
        if self.scl_head is None and objective == "scl":
            with torch.device("cpu"):
                head = DenoisingHead(self.config)
            head.reset_parameters(torch.Generator().manual_seed(0))  # the same on every rank
            weight = self.lm_head.weight
            self.scl_head = head.to(self.device if weight.is_meta else weight.device, weight.dtype).train(self.training)
        elif isinstance(self.scl_head, DenoisingHead) and objective == "supervised":
            with gathered(self.scl_head.down):
                trained = bool(self.scl_head.down.any())
            self.scl_head = self.scl_head if trained else None
        self.config.has_head = self.scl_head is not None

    def new_modules(self) -> list[str]:
        return ["scl_head"] if self.config.has_head else []

    def new_modules_learning_rate(self) -> float:
        """1e-3 at SmolLM2-135M's width. Adam's effect on a layer's output grows with its width."""
        return 1e-3 * min(1.0, 576 / self.config.hidden_size)

    def compile_regions(self, **options: Any) -> None:
        compile_layers(self.model, **options)

    def while_training(self) -> AbstractContextManager[None]:
        return lean_layers(self.model)

    def diagnostic_cases(self, batch: Mapping[str, Tensor], number: int) -> Iterator[DiagnosticCase]:
        return token_cases(self, batch)

    def noise(self) -> GaussianNoise:
        return GaussianNoise(schedule=self.config.noise_schedule)

    @torch.no_grad()
    def embed_labels(self, tokens: Tensor) -> Tensor:
        """What hints are made from: the tokens' embeddings, centred and at a fixed length. [n] -> [n, d]"""
        sample = torch.arange(CENTRE_SAMPLE, device=tokens.device) * self.config.vocab_size // CENTRE_SAMPLE
        embeddings = self.get_input_embeddings()(torch.cat([sample, tokens]).to(self.device))
        embeddings = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
        centred = embeddings[CENTRE_SAMPLE:] - embeddings[:CENTRE_SAMPLE].mean(0)
        return self.config.hint_norm * nn.functional.normalize(centred, dim=-1)

    def denoise(self, state: Tensor, hint: Hint | None = None) -> Tensor:
        """From the backbone's state before its final norm to the input of `lm_head`."""
        hidden: Tensor = self.model.norm(state if self.scl_head is None else self.scl_head(state, hint))
        return hidden if self.config.logit_scale == 1 else hidden * self.config.logit_scale

    def project(self, hidden: Tensor) -> Tensor:
        return soft_cap(self.lm_head(hidden), self.config.logit_cap)

    def label_loss(self, hidden: Tensor, labels: Tensor) -> TokenScores:
        use = VocabularyProjection.cross_entropy
        return TokenScores(*self.lm_head(hidden, use=use, labels=labels, cap=self.config.logit_cap))

    def consistency_loss(self, first: Tensor, second: Tensor) -> Tensor:
        use = VocabularyProjection.logit_mse
        loss: Tensor = self.lm_head(first, use=use, other=second, cap=self.config.logit_cap)
        return loss

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        noise_keys: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        loss_only: bool = False,
        denoising: Denoising | None = None,
        **kwargs: Any,
    ) -> SCLCausalLMOutput | tuple[Any, ...]:
        """As in any causal language model, and:

        Args:
            position_ids: where they fall within a row, a new document starts, which sees no other.
            noise_keys: [rows] integers that fix each row's noise. Drawn from the global generator if absent.
            loss_only: the fast path. No `logits` are returned, and no work is spent on padding.
            denoising: set by `generate`.
        """
        return_dict = kwargs.pop("return_dict", None)
        name, inputs = ("inputs_embeds", inputs_embeds) if input_ids is None else ("input_ids", input_ids)
        if inputs is None:
            raise ValueError("Pass input_ids or inputs_embeds.")
        padding_mask = attention_mask if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2 else None
        real = documents = None
        if labels is not None or cache is None:
            every = torch.ones(inputs.shape[:2], dtype=torch.bool, device=inputs.device)
            real = every if padding_mask is None else padding_mask[:, -inputs.shape[1] :].bool()
            if cache is None and padding_mask is attention_mask and (loss_only or position_ids is not None):
                documents = Documents.of(real, position_ids)
                documents = documents if loss_only or len(documents.lengths) > len(inputs) else None

        if documents is None:
            use_cache = False if use_cache is None and labels is not None else use_cache
            kwargs |= {name: inputs, "attention_mask": attention_mask, "position_ids": position_ids}
            kwargs |= {"cache": cache, "use_cache": use_cache}
        else:
            if input_ids is not None:
                documents.share_prefixes(input_ids, self.model.config)
            kwargs |= {name: documents.pack(inputs), **documents.backbone_arguments(self.model.config)}
        state, outputs = self.encode(**kwargs)
        state = state if documents is None else documents.unpack(state)
        if denoising is not None:
            denoising.state = state[:, -1]

        loss = totals = None
        if labels is not None and real is not None:
            total, totals = self._score(state, labels, real, position_ids, noise_keys)
            loss = mean_loss(total, totals["num_labels"], num_items_in_batch)
        logits = None if loss_only else self.project(self.denoise(slice_logits_to_keep(state, logits_to_keep)))
        hidden_states = outputs.hidden_states if kwargs.get("output_hidden_states") else None
        if hidden_states is not None:
            earlier = hidden_states[:-1] if documents is None else map(documents.unpack, hidden_states[:-1])
            hidden_states = (*earlier, self.denoise(state) / self.config.logit_scale)
        output = SCLCausalLMOutput(loss, logits, outputs.cache, hidden_states, outputs.attentions, totals)
        return output.to_tuple() if return_dict is False else output

    def encode(self, output_hidden_states: bool | None = None, **kwargs: Any) -> tuple[Tensor, Any]:
        """Run the backbone. Return its state before the final norm, and all its outputs."""
        wanted = True if output_hidden_states else [-1]
        outputs = self.model(**kwargs, output_hidden_states=wanted, tie_last_hidden_states=False, return_dict=True)
        return outputs.hidden_states[-1], outputs

    def _score(
        self, state: Tensor, labels: Tensor, real: Tensor, position_ids: Tensor | None, noise_keys: Tensor | None
    ) -> tuple[Tensor, Totals]:
        """The summed loss of the labelled tokens, each predicted from the position before it, and the totals."""
        learned = learned_tokens(labels, real, position_ids)
        rows, columns = learned.nonzero(as_tuple=True)
        state, targets = state[rows, columns - 1], labels[rows, columns]
        totals = {"num_labels": learned.sum(1), "tokens": real.sum(1)}

        def per_row(values: Tensor) -> Tensor:
            return torch.zeros_like(learned, dtype=torch.float32).masked_scatter(learned, values.float()).sum(1)

        if not self.training or not self.config.denoises:
            # A zero hint changes nothing, but DDP wants a gradient for every weight of a head that was kept.
            idle = self.training and self.scl_head is not None
            scores = self.label_loss(self.denoise(state, self.noise().start(state, rows) if idle else None), targets)
            totals |= {
                "label_loss": per_row(scores.nll),
                "correct": per_row(scores.correct),
                "num_unhinted_tokens": totals["num_labels"],
            }
            return scores.total, totals

        passes = []

        def label_loss(hidden: Tensor) -> Tensor:
            passes.append(self.label_loss(hidden, targets))
            return passes[-1].total

        keys = fresh_keys(len(labels), labels.device) if noise_keys is None else noise_keys
        terms = self.config.scl_objective()(
            self.embed_labels(targets),
            fold(keys[rows], real.cumsum(1)[rows, columns]),
            noise=self.noise(),
            denoise=partial(self.denoise, state),
            label_loss=label_loss,
            consistency_loss=self.consistency_loss,
        )
        # Accuracy counts only the tokens that were predicted without a hint.
        totals |= {"correct": per_row(passes[0].correct & terms.dropped), "num_unhinted_tokens": per_row(terms.dropped)}
        return terms.loss, totals | term_totals(terms)

    def generate(
        self, *args: Any, denoising_steps: int | None = None, start_from_noise: bool | None = None, **kwargs: Any
    ) -> Any:
        """Transformers' `generate`, running the head `denoising_steps` times a token. Defaults come from the config."""
        if denoising_steps is None:
            denoising_steps = getattr(kwargs.get("generation_config"), "denoising_steps", self.config.denoising_steps)
        from_noise = self.config.start_from_noise if start_from_noise is None else start_from_noise
        steps = len(denoising_times(denoising_steps))
        if steps > 1 or from_noise:
            if not self.config.denoises:
                raise InputError("This model was not trained with hints, so it cannot denoise. Use denoising_steps=1.")
            if kwargs.get("assistant_model") is not None:
                raise Denoising.refusal("Assisted decoding")
            if kwargs.get("cache_implementation") == "paged":
                raise Denoising.refusal("Continuous batching")
            kwargs["denoising"] = Denoising(self, steps, from_noise)
        return super().generate(*args, **kwargs)

    def _get_logits_processor(self, generation_config: GenerationConfig, **kwargs: Any) -> LogitsProcessorList:
        processors = super()._get_logits_processor(generation_config, **kwargs)
        denoising = (kwargs.get("model_kwargs") or {}).get("denoising")
        if denoising is None:
            return processors
        denoising.wrap(processors, generation_config)
        return LogitsProcessorList([denoising])


AutoModelForCausalLM.register(SCLConfig, SCLForCausalLM)
