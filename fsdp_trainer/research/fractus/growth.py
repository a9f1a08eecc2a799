"""Makes, a tensor at a time, the weights of a larger model that computes what a smaller does.

Padding with zeros would change the function and leave new weights without a gradient for ever.
Here what is new is either a copy, or random on one side of a product and zero on the other.

A wider stream is the old one under an orthonormal map that takes the all-ones direction to the
all-ones direction. LayerNorm commutes with such a map, up to a factor, once its gain and bias are
folded into the matrices that read it. That holds for any ratio of widths.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fsdp_trainer.contracts import TensorSource
from fsdp_trainer.research.fractus.config import FractusConfig
from fsdp_trainer.research.fractus.inheritance import check_growth
from fsdp_trainer.research.fractus.model import skeleton
from fsdp_trainer.research.fractus.routing import expert_phases, gate_matrix, route
from fsdp_trainer.tensors import Computed, derive_seed, read_whole

_NOISE = 0.02
_WRITERS = ("w_out", "b_out", "U2", "w2", "b2")
# A bias that makes a feature of q and k too faint to matter, though it still has a gradient.
_FAINT = -6.0

Read = Callable[[str], Tensor]


def continue_from(
    old: FractusConfig, weights: TensorSource, new: FractusConfig, seed: int
) -> TensorSource:
    """Returns the initial weights of `new`, as `inherit` resolved it, from those of `old`."""
    check_growth(old, new)
    fresh = skeleton(new).initial_weights(seed)
    if dict(fresh.shapes) == dict(weights.shapes):
        return weights
    return Computed(fresh.shapes, _Growth(old, weights, new, fresh, seed).make)


def _stream_map(old: int, new: int, generator: torch.Generator) -> Tensor:
    """Returns a matrix [new, old] with orthonormal columns."""

    def basis(rows: int) -> Tensor:
        columns = torch.randn(rows, old, generator=generator, dtype=torch.float64)
        columns[:, 0] = 1.0
        q, r = torch.linalg.qr(columns)
        signed: Tensor = q * r.diagonal().sign()
        return signed

    return (basis(new) @ basis(old).T).float()


def _parent_experts(old: FractusConfig, new: FractusConfig) -> Tensor:
    """Returns, for each new expert, the old one near it on the circle that it copies."""
    was, now = (torch.tensor(expert_phases(config.n_experts)) for config in (old, new))
    parents = (now[:, None] - was).cos().argmax(1)
    if new.n_experts < 3 * old.n_experts:
        return parents
    # A token goes to `top_k` neighbours. Were they all copies of the nearest, a blend of old
    # experts would become just one. So each takes the parent that is most short of its old gate.
    centres = now - (now - now.roll(new.top_k - 1)) % math.tau / 2
    angles = torch.stack((centres.cos(), centres.sin()), 1)
    chosen, gates = route(angles, gate_matrix(old.n_experts), old.top_k)
    shares = torch.zeros(len(now), len(was)).scatter_(1, chosen, new.top_k * gates)
    for index in range(new.top_k - 1, len(now)):
        taken = parents[index - new.top_k + 1 : index].bincount(minlength=len(was))
        parents[index] = (shares[index] - taken).argmax()
    return parents


def _in_corner(small: Tensor, large: Tensor) -> Tensor:
    large[tuple(slice(size) for size in small.shape)] = small
    return large


class _Growth:
    def __init__(
        self,
        old: FractusConfig,
        weights: TensorSource,
        new: FractusConfig,
        fresh: TensorSource,
        seed: int,
    ) -> None:
        self.old, self.new, self.weights, self.fresh, self.seed = old, new, weights, fresh, seed
        self.random = torch.Generator().manual_seed(derive_seed(seed, "stream"))
        self.wider = new.d_model > old.d_model
        self.stretch = math.sqrt(new.d_model / old.d_model)
        # A normalised stream is orthogonal to all-ones, so a folded norm's bias goes there.
        self.norm_bias = new.d_model**-0.5
        if self.wider:
            self.map = _stream_map(old.d_model, new.d_model, self.random)

        # The old attention channel that each new one copies, and the old expert likewise.
        heads = torch.arange(new.n_heads) % old.n_heads
        features = torch.arange(new.head_width)
        self.channels = (heads[:, None] * old.head_width + features % old.head_width).flatten()
        whole_copies = new.head_width - new.head_width % old.head_width
        self.left_over = (features >= whole_copies).repeat(new.n_heads)
        self.parents = _parent_experts(old, new)

    def make(self, name: str) -> Tensor:
        # Each tensor has its own seed, since ranks ask for different ones.
        self.random.manual_seed(derive_seed(self.seed, "growth", name))
        if not name.startswith("layers."):
            return self._outside_blocks(name)
        _, index, module, leaf = name.split(".")
        fresh = read_whole(self.fresh, name)
        if int(index) >= self.old.n_layers:
            return fresh.zero_() if leaf in _WRITERS else fresh

        def read(path: str) -> Tensor:
            return read_whole(self.weights, f"layers.{index}.{path}").float()

        if module == "attn":
            return self._attention(leaf, read)
        if module == "moe":
            return self._experts(leaf, read, fresh)
        if module == "kuramoto":
            return self._oscillators(leaf, read, fresh)
        return self._norm(module, leaf, read(f"{module}.{leaf}"))

    def _noise(self, like: Tensor, std: float | Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.random).mul_(std)

    def _writing(self, tensor: Tensor) -> Tensor:
        """Widens a tensor whose last dimension is the stream."""
        return tensor @ self.map.T if self.wider else tensor

    def _reading(self, matrix: Tensor, norm: str, read: Read) -> Tensor:
        """Widens matrices [..., stream, outputs] that follow `norm`."""
        if not self.wider:
            return matrix
        folded = read(f"{norm}.weight").unsqueeze(1) * matrix
        out = self.map @ (folded - folded.mean(-2, keepdim=True)) / self.stretch
        out += (read(f"{norm}.bias") @ matrix).unsqueeze(-2) / (self.norm_bias * self.new.d_model)
        # Nothing is in the new directions yet. Reading them gives the writers a gradient there.
        noise = self._noise(out, _NOISE)
        return out.add_(noise).sub_(self.map @ (self.map.T @ noise))

    def _outside_blocks(self, name: str) -> Tensor:
        tensor = read_whole(self.weights, name).float()
        if tensor.ndim == 1:
            return tensor
        tensor = self._writing(tensor)
        if len(tensor) == self.fresh.shapes[name][0]:
            return tensor
        # New tokens start near the mean embedding, so none is likelier than an average one.
        return _in_corner(tensor, read_whole(self.fresh, name).add_(tensor.mean(0)))

    def _norm(self, module: str, leaf: str, tensor: Tensor) -> Tensor:
        if not self.wider:
            return tensor
        ones = torch.ones(self.new.d_model)
        if module != "norm_kur" or self.old.router == self.new.router == "token":
            return ones if leaf == "weight" else ones * self.norm_bias
        # There is no matrix to fold it into, and only the mean of its output has to be kept.
        if leaf == "weight":
            return ones + self._writing(tensor - tensor.mean()) * self.stretch
        return ones * tensor.mean()

    def _oscillators(self, leaf: str, read: Read, fresh: Tensor) -> Tensor:
        old, new = self.old, self.new
        if leaf != "projection":
            same = (old.n_oscillators, old.coupling_rank) == (new.n_oscillators, new.coupling_rank)
            return read(f"kuramoto.{leaf}") if same else fresh
        if old.router != "token":
            return fresh
        if not self.wider:
            return read("kuramoto.projection")
        # The phase's mean term is one more linear map of the same features.
        with_mean = read("kuramoto.projection") + math.tau / old.d_model
        return self._reading(with_mean, "norm_kur", read) - math.tau / new.d_model

    def _attention(self, leaf: str, read: Read) -> Tensor:
        """Widens an attention weight.

        Copying all of a head's features scales its scores alike, which the division undoes.
        """
        tensor = read(f"attn.{leaf}")
        if leaf == "b_qkv":
            tensor = tensor[:, self.channels]
            tensor[:2, self.left_over] = _FAINT
        elif leaf == "w_qkv":
            tensor = tensor[..., self.channels]
            tensor[:2, :, self.left_over] = 0.0
            if self.new.head_width > self.old.head_width:
                # Copies inside a head would otherwise get equal gradients for ever.
                tensor[:2] += self._noise(tensor[:2], 1e-3 * tensor.std())
            tensor = self._reading(tensor, "norm_attn", read)
        elif leaf == "w_out":
            # Copies share their old row unequally, so that they get different gradients.
            copies = self.channels.bincount()[self.channels].unsqueeze(1)
            shares = tensor[self.channels] / copies
            noise = self._noise(shares, shares.square().mean().sqrt())
            excess = torch.zeros_like(tensor).index_add_(0, self.channels, noise)
            tensor = self._writing(shares + (noise - excess[self.channels] / copies))
        elif leaf == "b_out":
            tensor = self._writing(tensor)
        return tensor

    def _experts(self, leaf: str, read: Read, fresh: Tensor) -> Tensor:
        if leaf in ("w1", "w2") and self.old.expert_rank:
            v, u, scale = (read(f"moe.{part}{leaf[1]}") for part in ("V", "U", "scale"))
            tensor = scale * v @ u.mT
        else:
            tensor = read(f"moe.{leaf}")
        if leaf in ("V1", "w1"):
            tensor = self._reading(tensor, "norm_moe", read)
        elif leaf in ("w2", "b2"):
            tensor = self._writing(tensor)
        elif leaf == "U2":
            tensor = self._writing(tensor.mT).mT
        # New rank is random in V and zero in U; new width is random on the way in, zero out.
        if leaf in ("U2", "w2"):
            fresh.zero_()
        elif leaf == "U1":
            fresh[:, : self.old.expert_width] = 0.0
        elif leaf == "V2":
            fresh[:, self.old.expert_width :] = 0.0
        return _in_corner(tensor[self.parents], fresh)
