"""The branches that work on each token alone. The ranks share out the width of each hidden layer."""

from torch import Tensor, nn

from lockstep.kernels.ops.experts import Routing, experts
from lockstep.models.config import MixtureConfig, MlpConfig, SideBySideConfig
from lockstep.models.layers.basic import Normalization
from lockstep.models.layers.builder import Builder, Context
from lockstep.models.sharding.ranks import sum_over_ranks
from lockstep.models.sharding.shard import Axis
from lockstep.support.exact import power


class Mlp(nn.Module):
    """The usual feed-forward, of one hidden layer. Unless it is a branch of its own, it gives just this rank's term."""

    def __init__(self, config: MlpConfig, build: Builder, is_branch: bool = True) -> None:
        super().__init__()
        hidden = build.split_columns("down", config.hidden_dim)
        outputs = dict.fromkeys(("gate", "up") if config.gated else ("up",), hidden)
        self.up = build.project_in(outputs, bias=config.bias, gated=config.gated, activation=config.activation)
        if is_branch:
            self.down = build.project_out("down", hidden, bias=config.bias)
        else:
            self.down = build.project({"down": Axis.whole(build.config.dim)}, hidden)

    def forward(self, x: Tensor, norm: Normalization | None, residual: Tensor | None, context: Context) -> Tensor:
        return self.down(self.up(x, norm, adapters=context.adapters), residual=residual, adapters=context.adapters)


class Mixture(nn.Module):
    """A mixture of experts. Every rank has the whole router and a share of each expert, so their loads are equal."""

    preferences: Tensor | None
    expert_scales: Tensor | None

    def __init__(self, config: MixtureConfig, build: Builder) -> None:
        super().__init__()
        self.config, self.shard, self.scale = config, build.shard, config.scale * build.config.branch_scale
        count, dim, stacks = Axis.whole(config.experts), Axis.whole(build.config.dim), build.within("experts.")
        self.router_norm = build.norm("router_norm", dim) if config.router_norm else None
        logits = {"router": count, "shared_gate": Axis.whole(1)} if config.shared else {"router": count}
        scale = power(dim.size, -0.5) if config.router_norm else 1.0
        self.router = build.project_in(logits, bias=config.bias, scale=scale, precise=True)
        build.vector(self, "preferences", count if config.preferences else None)
        build.vector(self, "expert_scales", count if config.expert_scales else None)
        self.shared = config.shared and Mlp(config.shared, build.within("shared."), is_branch=False)
        hidden = stacks.split_columns("0.down", config.hidden_dim)
        self.up = stacks.stack(config.experts, {"gate": hidden, "up": hidden}, dim, bias=config.bias, gated=True)
        self.down = stacks.stack(config.experts, {"down": dim}, hidden, bias=config.bias)

    def forward(self, x: Tensor, norm: Normalization | None, residual: Tensor | None, context: Context) -> Tensor:
        config, is_first = self.config, self.shard.rank == 0
        y = experts(
            x,
            self.router(x, self.router_norm or norm, adapters=context.adapters),
            self.routing(),
            self.up.matrix,
            self.down.matrix,
            norm=norm.terms() if norm else None,
            up_bias=self.up.bias,
            down_bias=self.down.bias if is_first else None,
            activation=config.activation,
            clamp=config.clamp,
            shared=self.shared(x, norm, None, context) if self.shared else None,
            scale=self.scale,
            residual=residual if is_first else None,
        )
        return sum_over_ranks(y) if self.shard.ranks > 1 else y

    def routing(self) -> Routing:
        config = self.config
        return Routing(
            config.experts, config.chosen, config.sigmoid, config.normalized, self.preferences, self.expert_scales
        )


class SideBySide(nn.Module):
    """Gemma 4's feed-forward. It is always followed by a norm, which adds the residual."""

    def __init__(self, config: SideBySideConfig, build: Builder) -> None:
        super().__init__()
        self.dense, self.mixture = Mlp(config.dense, build), Mixture(config.mixture, build)
        self.dense_post_norm = build.norm("dense_post_norm", build.config.dim)
        self.mixture_norm = build.norm("mixture_norm", build.config.dim)
        self.mixture_post_norm = build.norm("mixture_post_norm", build.config.dim)

    def forward(self, x: Tensor, norm: Normalization | None, residual: None, context: Context) -> Tensor:
        dense = self.dense_post_norm(self.dense(x, norm, None, context))
        return self.mixture_post_norm(self.mixture(x, self.mixture_norm, None, context), residual=dense)
