"""A block: a mixer and then a feed-forward, each added to the residual stream.

Both are called as `branch(x, norm, residual, context)` and give `residual + f(norm(x))`, so that the norm and the
sum can be folded into their products. A new kind is a config, a module and an entry in `_BRANCHES`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lockstep.models.config import AttentionConfig, BlockConfig, ConvolutionConfig, MlpConfig
from lockstep.models.layers.basic import Normalization
from lockstep.models.layers.builder import Builder, Context
from lockstep.models.layers.mixers import Attention, ShortConvolution


class Mlp(nn.Module):
    """The usual feed-forward, of one hidden layer. The ranks share out that layer's width."""

    def __init__(self, config: MlpConfig, build: Builder) -> None:
        super().__init__()
        hidden = build.shard.split(config.hidden_dim, build.column_unit("down"))
        outputs = dict.fromkeys(("gate", "up") if config.gated else ("up",), hidden)
        self.up = build.project_in(outputs, bias=config.bias, gated=config.gated, activation=config.activation)
        self.down = build.project_out("down", hidden, bias=config.bias)

    def forward(self, x: Tensor, norm: Normalization, residual: Tensor | None, context: Context) -> Tensor:
        return self.down(self.up(x, norm), residual=residual)


_BRANCHES: dict[type, Callable[[Any, Builder], nn.Module]] = {
    AttentionConfig: Attention,
    ConvolutionConfig: ShortConvolution,
    MlpConfig: Mlp,
}


class Block(nn.Module):
    def __init__(self, config: BlockConfig, build: Builder) -> None:
        super().__init__()
        dim, post_norms = build.config.dim, build.config.post_norms
        self.mixer_norm = build.norm("mixer_norm", dim)
        self.mixer = _BRANCHES[type(config.mixer)](config.mixer, build)
        self.mixer_post_norm = build.norm("mixer_post_norm", dim) if post_norms else None
        self.feed_forward_norm = build.norm("feed_forward_norm", dim)
        self.feed_forward = _BRANCHES[type(config.feed_forward)](config.feed_forward, build)
        self.feed_forward_post_norm = build.norm("feed_forward_post_norm", dim) if post_norms else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = _add(x, self.mixer, self.mixer_norm, self.mixer_post_norm, context)
        return _add(x, self.feed_forward, self.feed_forward_norm, self.feed_forward_post_norm, context)


def _add(x: Tensor, branch: nn.Module, norm: nn.Module, post_norm: nn.Module | None, context: Context) -> Tensor:
    if post_norm is None:
        return branch(x, norm, x, context)
    return post_norm(branch(x, norm, None, context), residual=x)
