"""`lowtide demo`: one small transformer, trained plain and wrapped, side by side."""

from __future__ import annotations

import copy
import statistics
import time
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

from lowtide import ORTModule, profile_memory
from lowtide._progress import progress

_LAYERS = 8
_HEAD_WIDTH = 32
_BYTE_VALUES = 256
# Width, rows and length. A GPU needs more work per kernel to be kept busy.
_SIZES = {"cpu": (128, 8, 256), "cuda": (512, 16, 1024)}


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(0.1),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class _Transformer(nn.Module):
    """Predicts each next byte, and returns the loss."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_BYTE_VALUES, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.layers = nn.ModuleList(_Layer(width) for _ in range(_LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _BYTE_VALUES))

    def forward(self, text: Tensor) -> Tensor:
        x = self.embedding(text[:, :-1]) + self.positions
        for layer in self.layers:
            x = layer(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


class _Trainer:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, text: Tensor) -> None:
        torch.manual_seed(len(self.losses))  # Both trainers drop the same activations.
        self.optimizer.zero_grad()
        start = _clock(text.device)
        loss = self.model(text)
        loss.backward()
        self.seconds.append(_clock(text.device) - start)
        self.losses.append(loss.item())
        self.optimizer.step()

    def figures(self, text: Tensor) -> Figures:
        self.optimizer.zero_grad()
        with profile_memory(text.device) as profile:
            self.model(text).backward()
        seconds = statistics.median(self.seconds[1:])
        return Figures(profile.peak_bytes, seconds, self.losses[0], self.losses[-1])


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _gradient_difference(first: nn.Module, second: nn.Module) -> Tensor:
    a, b = (
        torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None])
        for weights in (first.parameters(), second.parameters())
    )
    return (a - b).abs().max()


@dataclass(frozen=True)
class Figures:
    peak_bytes: int
    step_seconds: float
    first_loss: float
    last_loss: float


@dataclass(frozen=True)
class Comparison:
    setting: str
    report: str
    plain: Figures
    lowtide: Figures
    largest_gradient_difference: float

    def __str__(self) -> str:
        lines = [self.setting, "", self.report, ""]
        lines.append(f"{'':<8}{'measured peak':>16}{'step time':>13}{'loss':>20}")
        for name, figures in (("plain", self.plain), ("Lowtide", self.lowtide)):
            peak = f"{figures.peak_bytes / 2**20:,.1f} MiB"
            duration = f"{figures.step_seconds * 1e3:,.1f} ms"
            losses = f"{figures.first_loss:.4f} -> {figures.last_loss:.4f}"
            lines.append(f"{name:<8}{peak:>16}{duration:>13}{losses:>20}")
        lines += ["", f"Largest gradient difference: {self.largest_gradient_difference:.1e}"]
        return "\n".join(lines)


def run_demo(plan: str | None, steps: int) -> Comparison:
    """Trains for one step that captures and `steps` that are timed."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    width, rows, length = _SIZES[device]
    torch.manual_seed(0)
    model = _Transformer(width, length).to(device)
    wrapper = ORTModule(copy.deepcopy(model), plan=plan, memory_opt_level=None if plan else 1)
    plain, wrapped = _Trainer(model), _Trainer(wrapper)

    corpus = torch.tensor(list("".join(topics.values()).encode())).unfold(0, length + 1, 1)
    differences = []
    with progress("training"):
        for _ in range(1 + steps):
            text = corpus[torch.randint(len(corpus), (rows,))].to(device)
            plain.step(text)
            wrapped.step(text)
            differences.append(_gradient_difference(model, wrapper))
        return Comparison(
            f"Trained a transformer of {_LAYERS} layers and width {width} on {device}, "
            f"with {rows} x {length} bytes of text a step.\nPlan: {plan or 'level 1'}",
            str(wrapper.memory_report()),
            plain.figures(text),
            wrapped.figures(text),
            torch.stack(differences).max().item(),
        )
