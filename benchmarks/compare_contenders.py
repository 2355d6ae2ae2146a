"""Lowtide and its peers, each in its strongest set-up. Some patch their process for good."""

import importlib.util
import sys
import tempfile
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lowtide import ORTModule
from lowtide._runtime.sessions import Sessions
from workloads import IGNORED_LABEL, Workload

_MASK_MAKERS = ("create_causal_mask", "create_bidirectional_mask")
_ATTENTION = [
    getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}").default
    for kernel in (
        "cudnn_attention",
        "efficient_attention",
        "flash_attention",
        "flash_attention_for_cpu",
    )
]


@dataclass(frozen=True)
class Peer:
    label: str
    checkpointed: bool = False
    backend: str | None = None  # Of torch.compile.
    tuned: bool = True
    by_layer: bool = False
    ratio: float = 1.0  # activation_memory_budget
    chunked: bool = False
    keeps_attention: bool = False  # Each compiled layer recomputes all else.
    liger: str | None = None  # "all" of its kernels, or only its "loss".
    head: str | None = None  # Whose chunked loss: "trl" or "torch".

    def suits(self, workload: Workload) -> bool:
        is_llama = _is_llama(workload)
        if self.liger or self.head == "trl":  # Their kernels are Triton's.
            return is_llama and workload.device.type == "cuda"
        if self.head == "torch":
            return is_llama and hasattr(nn.functional, "linear_cross_entropy")
        if self.chunked:
            return is_llama
        return self.tuned or bool(_needless_mask_makers(workload))

    def make(self, workload: Workload, before_running: Callable[[], None]) -> nn.Module:
        """Takes over the workload's model. `before_running` is called once it is compiled."""
        model = workload.model
        if self.liger:
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            rest = self.liger == "all"
            apply_liger_kernel_to_llama(rope=rest, rms_norm=rest, swiglu=rest, model=_base(model))
        if self.backend and self.tuned:
            for source, name in _needless_mask_makers(workload):
                setattr(source, name, lambda *_, **__: None)
        if self.by_layer:
            for layer in workload.layers(model):
                forward = _keeping_attention(layer) if self.keeps_attention else layer.forward
                layer.forward = self._compiled(forward, before_running)
        if self.checkpointed:
            workload.checkpoint_layers(model)
        if self.backend is None:
            before_running()
        elif self.chunked:
            torch._inductor.config.auto_chunker.enable = True
            loss_of = self._compiled(lambda batch: model(**batch).loss, before_running)
            return _LossOnly(model, loss_of)
        elif not self.by_layer:
            model = self._compiled(model, before_running)
        if self.head:
            return _LossOnly(model, {"trl": _trl_loss, "torch": _torch_loss}[self.head](model))
        return model

    def _compiled(self, function: Any, before_running: Callable[[], None]) -> Any:
        torch._functorch.config.activation_memory_budget = self.ratio
        # Otherwise backward is compiled in mid-step, while the others wait for the device.
        torch._functorch.config.force_non_lazy_backward_lowering = True
        # Otherwise transformers' context variables break the graph at a checkpoint.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True

        def backend(graph: Any, examples: Any) -> Any:
            run = torch._dynamo.lookup_backend(self.backend or "")(graph, examples)

            def in_turn(*inputs: Any) -> Any:
                before_running()
                return run(*inputs)

            return in_turn

        return torch.compile(function, backend=backend, dynamic=False)


@dataclass(frozen=True)
class Unsloth:
    """As its notebooks set LoRA up, with 16-bit weights like the others'."""

    label: str = "Unsloth"

    def suits(self, workload: Workload) -> bool:
        is_lora = hasattr(workload.model, "peft_config") and _is_llama(workload)
        is_installed = importlib.util.find_spec("unsloth") is not None
        return is_lora and is_installed and workload.device.type == "cuda"

    def make(self, workload: Workload, before_running: Callable[[], None]) -> nn.Module:
        from unsloth import FastLanguageModel

        before_running()
        adapted: Any = workload.model
        adapters, base = adapted.peft_config["default"], adapted.unload()
        with tempfile.TemporaryDirectory() as folder:  # It patches only what it loads.
            base.save_pretrained(folder)
            _least_tokenizer().save_pretrained(folder)
            length = workload.batch["input_ids"].shape[1]
            loaded, _ = FastLanguageModel.from_pretrained(
                folder, max_seq_length=length, dtype=base.dtype, load_in_4bit=False
            )
        model: nn.Module = FastLanguageModel.get_peft_model(
            loaded,
            r=adapters.r,
            lora_alpha=adapters.lora_alpha,
            use_gradient_checkpointing="unsloth",
        )
        return model.train()


@dataclass(frozen=True)
class Lowtide:
    label: str
    budget: int | str = "auto"

    def make(self, workload: Workload, before_running: Callable[[], None]) -> nn.Module:
        # A call reads the free memory when capture is over, and before it times or runs any op.
        read_free_memory = Sessions.read_free_memory

        def in_turn(*arguments: Any) -> None:
            before_running()
            read_free_memory(*arguments)

        Sessions.read_free_memory = in_turn  # type: ignore[assignment, method-assign]
        return ORTModule(
            workload.model, memory_budget=self.budget, skip_padding=workload.skip_padding
        )


Contender = Peer | Unsloth | Lowtide

PEERS: dict[str, Peer | Unsloth] = {
    "eager": Peer("eager"),
    "checkpointing": Peer("per-layer checkpointing", checkpointed=True),
    "compile": Peer("tuned torch.compile", backend="inductor"),
    "compile-checkpointed": Peer("torch.compile, checkpointed", True, "inductor"),
    "compile-chunked": Peer("torch.compile, checkpointed, chunked", True, "inductor", chunked=True),
    "compile-ratio": Peer("torch.compile, memory budget 0.3", backend="inductor", ratio=0.3),
    "compile-stock": Peer("stock torch.compile", backend="inductor", tuned=False),
    "liger": Peer("Liger", liger="all"),
    "liger-checkpointed": Peer("Liger, checkpointed", checkpointed=True, liger="all"),
    "layers-liger": Peer(
        "compiled layers, Liger's loss", backend="inductor", by_layer=True, liger="loss"
    ),
    "layers-liger-checkpointed": Peer(
        "compiled layers, Liger's loss, checkpointed", True, "inductor", by_layer=True, liger="loss"
    ),
    "layers-attention": Peer(
        "compiled layers that keep attention, linear_cross_entropy",
        backend="inductor",
        by_layer=True,
        keeps_attention=True,
        head="torch",
    ),
    "trl": Peer("stock TRL", checkpointed=True, head="trl"),
    "unsloth": Unsloth(),
    **{
        f"aot-{ratio}": Peer(f"aot_eager, memory budget {ratio}", backend="aot_eager", ratio=ratio)
        for ratio in (0.5, 0.2, 0.05)
    },
}


def usual_peers(device: str) -> list[str]:
    on_cpu = [name for name in PEERS if name.startswith("aot-")]
    if device == "cpu":
        return ["eager", "checkpointing", "compile", *on_cpu]
    return [name for name in PEERS if name not in on_cpu]


class _LossOnly(nn.Module):
    """Logits can be chunked only where they are not returned."""

    def __init__(self, model: nn.Module, loss_of: Callable[[Any], torch.Tensor]) -> None:
        super().__init__()
        self.model, self._loss_of = model, loss_of

    def forward(self, **batch: torch.Tensor) -> Any:
        return types.SimpleNamespace(loss=self._loss_of(batch))


def _keeping_attention(layer: nn.Module) -> Callable[..., Any]:
    contexts = partial(create_selective_checkpoint_contexts, _ATTENTION)
    forward = layer.forward
    return lambda *arguments, **named: checkpoint(
        forward, *arguments, use_reentrant=False, context_fn=contexts, **named
    )


def _trl_loss(model: nn.Module) -> Callable[[Any], torch.Tensor]:
    """What SFTTrainer asks of its fused head."""
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(_base(model), outputs=("log_probs", "entropy", "is_top1"))
    return lambda batch: model(**batch, fused_lm_head=True).loss


def _torch_loss(model: nn.Module) -> Callable[[Any], torch.Tensor]:
    base = _base(model)

    def loss_of(batch: Any) -> torch.Tensor:
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        hidden = base.model(**inputs).last_hidden_state.flatten(0, 1)
        labels = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED_LABEL).flatten()
        chunked = nn.LinearCrossEntropyOptions()
        return nn.functional.linear_cross_entropy(
            hidden, base.lm_head.weight, labels, options=chunked
        )

    return loss_of


def _least_tokenizer() -> Any:
    """The workloads are random numbers, but Unsloth loads no model without a tokenizer."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="a", eos_token="b"
    )


def _is_llama(workload: Workload) -> bool:
    return bool(_base(workload.model).config.model_type == "llama")


def _base(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _needless_mask_makers(workload: Workload) -> list[tuple[Any, str]]:
    """Under Dynamo these build a mask even with no padding, which slows attention."""
    source = sys.modules[type(_base(workload.model)).__module__]
    is_padded = "attention_mask" in workload.batch
    return [(source, name) for name in _MASK_MAKERS if hasattr(source, name) and not is_padded]
