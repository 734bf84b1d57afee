"""Any causal language model with a denoising head."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Cache
from transformers.integrations import is_fsdp_managed_module
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep

from scl_hf.core import GaussianNoise, Hint, denoising_times, fold, fresh_keys
from scl_hf.drafter import FOLDER, Drafter
from scl_hf.drafter import generate as generate_with_drafter
from scl_hf.errors import InputError
from scl_hf.lm import decoding, format1, loading, saving
from scl_hf.lm.backbone import original, stop_tokens, text_side
from scl_hf.lm.config import SCLConfig
from scl_hf.lm.fast.attention import restoring_attention
from scl_hf.lm.fast.compilation import compile_layers
from scl_hf.lm.fast.last_layer import selective_last_layer
from scl_hf.lm.fast.lean_adapters import lean_adapters
from scl_hf.lm.fast.lean_layers import lean_layers
from scl_hf.lm.fast.loss import TokenScores
from scl_hf.lm.fast.packing import PackedBatch, TokenStates
from scl_hf.lm.head import DenoisingHead
from scl_hf.lm.neftune import with_neftune_noise
from scl_hf.lm.running import Encoded
from scl_hf.lm.teacher_forcing import token_cases
from scl_hf.lm.wrapper import BackboneWrapper
from scl_hf.training.model import DiagnosticCase, Totals, mean_loss, term_totals

CENTRE_SAMPLE = 512  # embeddings whose mean stands for the whole vocabulary's
# What `DataCollatorWithFlattening` says of the documents, besides their positions.
FLATTENING_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


@dataclass
class SCLCausalLMOutput(CausalLMOutputWithPast):
    """`loss` is the SCL objective in training mode and the hint-free NLL otherwise. `logits` never see a label."""

    totals: Totals | None = None


class SCLForCausalLM(BackboneWrapper):
    """A stock model, `backbone`, and `scl_head`, which adds to the input of its `lm_head` only when it has a hint."""

    config: SCLConfig
    task = "causal_lm"
    scl_head: Any
    drafter: Drafter | None = None

    def __init__(self, config: SCLConfig, backbone: nn.Module | None = None) -> None:
        """Build a random model, or share the weights of `backbone`. Most callers want `from_backbone`."""
        super().__init__(config, AutoModelForCausalLM.from_config(config.text_config) if backbone is None else backbone)
        self.origin = saving.Origin.of(self.backbone)
        self.register_module("scl_head", None)
        if config.has_head and config.format_version == 1:
            format1.use_head(self)
        elif config.has_head:
            self.set_head(self.new_head())

    @classmethod
    def from_backbone(cls, backbone: str | os.PathLike[str] | nn.Module, **kwargs: Any) -> "SCLForCausalLM":
        """Add a head to a hub id, a folder, a loaded model or a PEFT model. An SCL model keeps the head that it has.

        Fields of `SCLConfig` go to the config, and other arguments to `from_pretrained`. Weights load in float32
        unless `dtype` says otherwise, because small updates vanish in bf16.
        """
        model: SCLForCausalLM = loading.from_backbone(cls, backbone, **kwargs)
        return model

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
        """Load a model or an adapter (as a PEFT model), with its head and, unless `drafter=False`, its drafter."""
        return loading.from_pretrained(cls, pretrained_model_name_or_path, **kwargs)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save the backbone as its own `save_pretrained` does, and the head under `scl/`."""
        hub = {name: kwargs.pop(name) for name in saving.PUSH_ARGUMENTS & kwargs.keys()}
        save = format1.save if self.config.format_version == 1 else saving.save_model
        save(
            self,
            Path(save_directory),
            self.state_dict() if state_dict is None else state_dict,
            is_main_process,
            **kwargs,
        )
        if self.drafter is not None and is_main_process:
            self.drafter.save_pretrained(Path(save_directory, FOLDER))
        if push_to_hub and is_main_process:
            self.push_to_hub(**{"repo_id": Path(save_directory).name} | hub)

    def for_checkpoint(self, trained: nn.Module, folder: Path) -> Any:
        return loading.for_checkpoint(trained, folder)

    def load_checkpoint(self, folder: Path) -> bool:
        if self.config.format_version == 1:
            return False
        saving.load_checkpoint(self, folder)
        return True

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward" and "fused_lm_head" in inspect.signature(value, follow_wrapped=False).parameters:
            raise InputError(
                "TRL's trainers go from the backbone straight to lm_head, which would skip the SCL head. "
                "Use SCLTrainer, or give TRL the saved folder, which is a stock model."
            )
        if name == "drafter":  # no submodule: it is not cast, trained or saved with the backbone's weights
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def new_head(self) -> DenoisingHead:
        return DenoisingHead(
            original(self.runner.lm_head).in_features, original(self.get_input_embeddings()).embedding_dim
        )

    def set_head(self, head: nn.Module | None) -> None:
        """Put it beside `lm_head`, or on the CPU if that has no weights yet."""
        if head is not None:
            weight = original(self.runner.lm_head).weight
            dtype = weight.dtype if weight.is_floating_point() and weight.requires_grad else torch.float32
            head.to("cpu" if weight.is_meta else weight.device, dtype).train(self.training)
        self.scl_head, self.config.has_head = head, head is not None

    def set_objective(self, objective: str) -> None:
        """SCL needs a head, and the supervised control has none, unless it is of format 1 and so shapes the logits."""
        super().set_objective(objective)
        if objective == "scl" and self.scl_head is None:
            self.set_head(self.new_head())
        elif objective == "supervised" and self.config.format_version > 1:
            self.set_head(None)

    def new_modules(self) -> list[str]:
        return ["scl_head"] if self.config.has_head else []

    def new_modules_learning_rate(self) -> float:
        """1e-3 at SmolLM2-135M's width. Adam's effect on a layer's output grows with its width."""
        return 1e-3 * min(1.0, 576 / int(original(self.runner.lm_head).in_features))

    def compile_regions(self, **options: Any) -> None:
        compile_layers(self.get_decoder(), **options)

    @contextmanager
    def while_training(self) -> Iterator[None]:
        """Afterwards the backbone is a stock model again."""
        with ExitStack() as stack, restoring_attention(self.config.get_text_config()):
            for change in (lean_layers, lean_adapters, selective_last_layer):
                stack.enter_context(change(self.get_decoder()))
            # DDP would wait for the gradients of an image encoder that no text reaches.
            reached = {weight for module in text_side(self.backbone) for weight in module.parameters()}
            for weight in set(self.backbone.parameters()) - reached:
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(False)
            # The embedding of `padding_idx` gets no gradient, and many models pad with the token that ends a turn.
            for module in self.get_input_embeddings().modules():
                if isinstance(module, nn.Embedding) and module.padding_idx in stop_tokens(self.generation_config):
                    stack.callback(setattr, module, "padding_idx", module.padding_idx)
                    module.padding_idx = None
            yield

    def diagnostic_cases(self, batch: Mapping[str, Tensor], number: int) -> Iterator[DiagnosticCase]:
        return token_cases(self, batch)

    def noise(self) -> GaussianNoise:
        return GaussianNoise(schedule=self.config.noise_schedule)

    def first_hint(self, keys: Tensor, from_noise: bool) -> Hint:
        like = keys.new_empty(len(keys), original(self.get_input_embeddings()).embedding_dim, dtype=torch.float32)
        return self.noise().start(like, keys, from_noise=from_noise)

    @torch.no_grad()
    def embed_labels(self, tokens: Tensor) -> Tensor:
        """What hints are made from: the tokens' embeddings, centred and at a fixed length. [n] -> [n, d]"""
        sample = torch.arange(CENTRE_SAMPLE, device=tokens.device) * self.config.vocab_size // CENTRE_SAMPLE
        embeddings = self.get_input_embeddings()(torch.cat([sample, tokens]))
        embeddings = embeddings.to(tokens.device, torch.promote_types(embeddings.dtype, torch.float32))
        centred = embeddings[CENTRE_SAMPLE:] - embeddings[:CENTRE_SAMPLE].mean(0)
        return self.config.hint_norm * nn.functional.normalize(centred, dim=-1)

    def denoise(self, state: Tensor, hint: Hint | None = None) -> Tensor:
        """From the backbone's hidden state to the input of `lm_head`."""
        if self.scl_head is not None and hasattr(self, "hf_device_map"):  # accelerate's hooks do not know the head
            state, hint = send_to_device((state, hint), next(self.scl_head.parameters()).device)
        if self.config.format_version == 1:
            state = self.get_submodule(format1.FINAL_NORM)(self.scl_head(state, hint))
        elif hint is not None:
            state = self.scl_head(state, hint)
        return state

    def project(self, hidden: Tensor) -> Tensor:
        return self.runner.logits(hidden)

    def label_loss(self, hidden: Tensor, labels: Tensor) -> TokenScores:
        losses = self.runner.losses()
        return losses.cross_entropy(losses.predict(hidden), labels)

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
        packed_batch: PackedBatch | None = None,
        neftune_noise_alpha: float | None = None,
        **kwargs: Any,
    ) -> Any:
        """As in any causal language model, and:

        Args:
            position_ids: where they fall within a sequence, a new document starts, which sees no other.
            noise_keys: [batch] integers that fix each sequence's noise. Drawn from the global generator if absent.
            loss_only: no `logits` are returned, and no work is spent on padding where the backbone allows it.
            packed_batch: the layout of this batch, if a collator has worked it out.
        """
        return_dict = kwargs.pop("return_dict", None)
        name, inputs = ("inputs_embeds", inputs_embeds) if input_ids is None else ("input_ids", input_ids)
        if inputs is None:
            raise ValueError("Pass input_ids or inputs_embeds.")
        kwargs = {key: value for key, value in kwargs.items() if key not in FLATTENING_ARGUMENTS}
        padding_mask = attention_mask if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2 else None
        # A cache, a mask of the caller's own or an image refers to the batch as it is laid out.
        movable = cache is None and padding_mask is attention_mask
        loss_only = loss_only and labels is not None
        batch = packed_batch
        if batch is None and (labels is not None or (movable and position_ids is not None)):
            mask = torch.ones(inputs.shape[:2]) if padding_mask is None else padding_mask[:, -inputs.shape[1] :]
            batch = PackedBatch.of(mask, position_ids, labels, input_ids)
        batch = batch and batch.to(inputs.device)
        if neftune_noise_alpha and self.training and batch and input_ids is not None:
            keys = fresh_keys(len(inputs), inputs.device) if noise_keys is None else noise_keys
            inputs = with_neftune_noise(self.get_input_embeddings()(input_ids), batch, keys, neftune_noise_alpha)
            name, batch = "inputs_embeds", batch.unshared()  # with their noise, beginnings differ
        if labels is not None:
            self.runner.losses()  # its check runs the backbone, which is best done before the batch does
            if self.training and self.config.router_weight:
                kwargs["output_router_logits"] = True

        only_text = not any(isinstance(value, Tensor | list) for value in kwargs.values())
        if batch and movable and (batch.has_packed_sequences or (loss_only and only_text)):
            every_token = not loss_only or any(
                kwargs.get(key, getattr(self.config.get_text_config(), key, False))
                for key in ("output_router_logits", "output_hidden_states")
            )
            batch = batch if every_token else batch.for_loss or batch
            encoded = self.runner.encode(batch, name, inputs, position_ids is not None, **kwargs)
            output = self._unpacked_output(batch, encoded, None if loss_only else logits_to_keep)
        else:
            use_cache = False if use_cache is None and labels is not None else use_cache
            given = {"attention_mask": attention_mask, "position_ids": position_ids, "cache": cache, name: inputs}
            kwargs |= {key: value for key, value in (given | {"use_cache": use_cache}).items() if value is not None}
            if labels is None or batch is None:
                if isinstance(logits_to_keep, Tensor) or logits_to_keep:
                    kwargs["logits_to_keep"] = logits_to_keep
                return self.served_model()(**kwargs, return_dict=return_dict is not False)
            states, outputs = self.runner.hidden_states(None if loss_only else self.hint_free_logits, **kwargs)
            encoded = Encoded(TokenStates(states, batch.index), outputs.get("aux_loss"), None)
            output = {key: outputs.get(key) for key in ("cache", "hidden_states", "attentions")}
            output["logits"] = None if loss_only else slice_logits_to_keep(outputs.logits, logits_to_keep)

        if labels is not None:
            total, output["totals"] = self._score(batch, encoded, labels, noise_keys)
            output["loss"] = mean_loss(total, batch.num_labels, num_items_in_batch)
        result = SCLCausalLMOutput(**output)
        return result.to_tuple() if return_dict is False else result

    def hint_free_logits(self, state: Tensor) -> Tensor:
        """The output of `lm_head`, for the backbone to scale or cap."""
        return self.runner.raw_logits(self.denoise(state))

    def _unpacked_output(self, batch: PackedBatch, encoded: Encoded, keep: int | Tensor | None) -> dict[str, Any]:
        output: dict[str, Any] = {}
        if keep is not None:
            states = slice_logits_to_keep(batch.unpack(encoded.states.all()), keep)
            output["logits"] = self.project(self.denoise(states))
        if encoded.hidden_states:
            output["hidden_states"] = tuple(batch.unpack(layer.all()) for layer in encoded.hidden_states)
        return output

    def _score(
        self, batch: PackedBatch, encoded: Encoded, labels: Tensor, noise_keys: Tensor | None
    ) -> tuple[Tensor, Totals]:
        """The summed loss of the labelled tokens, each predicted from the position before it, and the totals."""
        state, targets = encoded.states.of(batch.predictors), labels.flatten()[batch.label_index]
        losses, by_sequence = self.runner.losses(), batch.sum_by_sequence
        totals = {"num_labels": batch.num_labels, "tokens": batch.num_tokens}
        passes = []

        def label_loss(prediction: Tensor) -> Tensor:
            passes.append(losses.cross_entropy(prediction, targets))
            return passes[-1].total

        if self.training and self.config.denoises:
            keys = fresh_keys(len(labels), labels.device) if noise_keys is None else noise_keys
            terms = self.config.scl_objective()(
                self.embed_labels(targets),
                fold(keys[batch.label_index // batch.shape[1]], batch.label_numbers),
                noise=self.noise(),
                denoise=lambda hint: losses.predict(self.denoise(state, hint)),
                label_loss=label_loss,
                consistency_loss=losses.logit_mse,
            )
            total, nll_weight = terms.loss, 2 * self.config.label_weight
            # Accuracy counts only the tokens that were predicted without a hint.
            totals |= term_totals(terms) | {"num_unhinted_tokens": by_sequence(terms.dropped)}
            totals["correct"] = by_sequence(passes[0].correct & terms.dropped)
        else:
            # A zero hint changes nothing, but DDP wants a gradient for every weight of a head that was kept.
            idle = self.first_hint(targets, False) if self.training and self.scl_head is not None else None
            total, nll_weight = label_loss(losses.predict(self.denoise(state, idle))), 1.0
            totals |= {"label_loss": by_sequence(passes[0].nll), "num_unhinted_tokens": batch.num_labels}
            totals["correct"] = by_sequence(passes[0].correct)

        if self.training and isinstance(encoded.router_loss, Tensor):
            # It is a mean. Counted once a label, it keeps its ratio to the NLL under any accumulation and world size.
            total = total + nll_weight * self.config.router_weight * len(targets) * encoded.router_loss.to(total.device)
        return total, totals

    def generate(
        self,
        *args: Any,
        denoising_steps: int | None = None,
        start_from_noise: bool | None = None,
        drafter: Drafter | bool = True,
        **kwargs: Any,
    ) -> Any:
        """The backbone's `generate`, running the head `denoising_steps` times a token, by default the config's.

        With one step it uses the model's drafter, if there is one. `drafter` may be False, or another one.
        """
        if torch.distributed.is_initialized() and any(map(is_fsdp_managed_module, self.modules())):
            kwargs.setdefault("synced_gpus", True)  # the backbone asks only whether FSDP wraps the backbone itself
        draft = {name: kwargs.pop(name) for name in ("draft_tokens", "draft_steps") if name in kwargs}
        if denoising_steps is None:
            denoising_steps = getattr(kwargs.get("generation_config"), "denoising_steps", self.config.denoising_steps)
        from_noise = self.config.start_from_noise if start_from_noise is None else start_from_noise
        if len(denoising_times(denoising_steps)) > 1 or from_noise:
            return decoding.generate(self, denoising_steps, from_noise, *args, **kwargs)
        chosen = self.drafter if drafter is True else drafter
        if isinstance(chosen, Drafter) and len(args) < 2:
            options: dict[str, Any] = draft | kwargs
            return generate_with_drafter(self.served_model(), chosen, *args, **options)
        return self.served_model().generate(*args, **kwargs)

    def served_model(self) -> Any:
        """A stock model that gives the hint-free logits: the backbone or, in format 1, a view of it with the head."""
        return self.runner.with_lm_head(self.hint_free_logits) if self.config.format_version == 1 else self.backbone


AutoModelForCausalLM.register(SCLConfig, SCLForCausalLM)
