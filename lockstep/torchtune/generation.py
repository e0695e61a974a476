"""Generation at the tensor level, with the arguments, shapes and dtypes of `torchtune.generation`."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.cpu.loading import loaded_isa
from lockstep.kernels.library import Backend
from lockstep.kernels.ops.sample import sample as fused_sample
from lockstep.models.state import overflow_advice
from lockstep.support.checks import integer, token_ids
from lockstep.torchtune.decoder import TransformerDecoder
from lockstep.torchtune.masks import get_causal_mask_from_padding_mask, get_position_ids_from_padding_mask

NextToken = Callable[..., tuple[Tensor, Tensor]]


class _DefaultPadId(int):
    """This is torchtune's default of 0, in a form that can be told from a 0 that the caller chose."""


_DEFAULT_PAD_ID = _DefaultPadId(0)


def multinomial_sample_one(probs: Tensor, q: Tensor) -> Tensor:
    """Sample from `probs` `[batch, vocab]` by exponential noise `q`: int32 `[batch, 1]`."""
    return (probs / q).argmax(dim=-1, keepdim=True).int()


def sample(logits: Tensor, *, temperature: float = 1.0, top_k: int | None = None, q: Tensor | None = None) -> Tensor:
    """Sample from `logits` `[batch, vocab]`: int32 `[batch, 1]`.

    Logits that tie with the k-th largest stay. Without `q`, the noise comes from PyTorch's global generator.
    """
    return _sample(logits, temperature, top_k, q, "cpu" if logits.is_cpu and loaded_isa() else "reference")


def generate_next_token(
    model: TransformerDecoder,
    input_pos: Tensor,
    x: Tensor,
    q: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
) -> tuple[Tensor, Tensor]:
    """One step after the tokens `x` `[batch, length]`: int32 tokens `[batch, 1]` and logits `[batch, 1, vocab]`.

    It compiles whole: `torch.compile(generate_next_token, fullgraph=True)`.
    """
    if not isinstance(model, TransformerDecoder):  # A wrapper, or any other module with torchtune's call.
        logits = model(x, mask=mask, input_pos=input_pos)[:, -1:]
        return sample(logits[:, 0], temperature=temperature, top_k=top_k, q=q), logits
    logits = model(x, mask=mask, input_pos=input_pos, _last_only=True)
    return _sample(logits[:, 0], temperature, top_k, q, model._decoder.storage.backend, _cache_dtype(model)), logits


def update_stop_tokens_tracker(tokens: Tensor, stop_tokens: Tensor, stop_token_reached: Tensor) -> Tensor:
    """Mark in `stop_token_reached` `[batch]`, in place, the rows of `tokens` `[batch, 1]` that are stop tokens."""
    return stop_token_reached.logical_or_(torch.isin(tokens.flatten(), stop_tokens))


@torch.no_grad()
def generate(
    model: TransformerDecoder,
    prompt: Tensor,
    *,
    max_generated_tokens: int,
    pad_id: int = _DEFAULT_PAD_ID,
    temperature: float = 1.0,
    top_k: int | None = None,
    stop_tokens: Sequence[int] | Tensor | None = None,
    rng: torch.Generator | None = None,
    custom_generate_next_token: NextToken | None = None,
    compiled_generate_next_token: NextToken | None = None,
    padding_mask: Tensor | None = None,
    min_generated_tokens: int = 0,
) -> tuple[Tensor, Tensor]:
    """Continue `prompt`, `[length]` or left-padded `[batch, length]`, with or without caches.

    Returns the prompt followed by the new tokens, and the raw logits `[batch, new, vocab]`. A row keeps its stop
    token; its later tokens and logits are 0. A row's leading `pad_id`s are padding, unless `padding_mask` (True
    on real tokens) says which are. No stop token is drawn among the first `min_generated_tokens`.
    Steps after the first go through `custom_generate_next_token`, which torchtune later renamed `compiled_...`.
    """
    if not isinstance(prompt, Tensor):
        raise TypeError(f"prompt must be a tensor of token ids, not {type(prompt).__name__}")
    prompt = torch.atleast_2d(prompt)
    stop_tokens = [] if stop_tokens is None else token_ids("stop_tokens", stop_tokens)
    real = _real_tokens(prompt, pad_id, padding_mask)
    integer("min_generated_tokens", min_generated_tokens, 0, integer("max_generated_tokens", max_generated_tokens))
    _check_sampling(temperature, top_k)
    (rows, length), device, vocab = prompt.shape, prompt.device, model.tok_embeddings.num_embeddings
    fed = length + max(max_generated_tokens - 1, 0)  # The last new token is never fed.
    token_ids("the prompt", prompt[real], vocab)
    if (needed := int(real.sum(dim=1).max()) + fed - length) > getattr(model, "max_seq_len", needed):
        raise ValueError(
            f"the prompt and the new tokens need {needed} positions, but the model has {model.max_seq_len}"
        )
    capacity = model.decoder_max_cache_seq_len if model.caches_are_enabled() else None
    if capacity is not None:
        if fed > capacity:
            raise ValueError(
                f"{length} prompt and {max_generated_tokens} new tokens exceed the cache's capacity of {capacity}"
            )
        model.reset_caches()

    real_so_far = functional.pad(real, (0, fed - length), value=True)
    masks = get_causal_mask_from_padding_mask(real_so_far, capacity)
    positions = get_position_ids_from_padding_mask(real_so_far)
    tokens = functional.pad(prompt.masked_fill(~real, 0), (0, max_generated_tokens))
    all_logits = torch.empty(rows, max_generated_tokens, vocab, dtype=torch.float32, device=device)
    stops = torch.tensor(stop_tokens, dtype=torch.int64, device=device)
    stopped = torch.zeros(rows, dtype=torch.bool, device=device)
    later_step = custom_generate_next_token or compiled_generate_next_token or generate_next_token

    count = 0
    while count < max_generated_tokens and not (stop_tokens and stopped.all()):
        end = length + count
        new = slice(end - 1 if capacity and count else 0, end)
        q = None if rng is None else _exponential(torch.rand(rows, vocab, generator=rng, device=device))
        token, logits = (later_step if count else generate_next_token)(
            model,
            input_pos=_own(positions[:, new]),
            x=_own(tokens[:, new]),
            mask=_own(masks[:, new, : capacity or end]),
            temperature=temperature,
            top_k=top_k or None,
            q=q,
        )
        if stop_tokens and count < min_generated_tokens:
            allowed = logits[:, -1].masked_fill(torch.isin(torch.arange(vocab, device=device), stops), -torch.inf)
            token = sample(allowed, temperature=temperature, top_k=top_k, q=q)
        tokens[:, end] = token[:, 0].masked_fill(stopped, 0)
        all_logits[:, count] = logits[:, -1].masked_fill(stopped[:, None], 0)
        update_stop_tokens_tracker(token, stops, stopped)
        count += 1
    if all_logits[:, :count].sum().isnan():
        raise ValueError(f"the model's logits hold NaN{overflow_advice(_cache_dtype(model))}")
    tokens[:, :length] = prompt
    return tokens[:, : length + count].contiguous(), all_logits[:, :count].contiguous()


def _real_tokens(prompt: Tensor, pad_id: int, padding_mask: Tensor | None) -> Tensor:
    if prompt.ndim != 2 or prompt.numel() == 0:
        raise ValueError(f"prompt must be [length] or [batch, length] and not empty, not {list(prompt.shape)}")
    if padding_mask is None:
        real = (prompt != integer("pad_id", pad_id, -(2**63))).cumsum(dim=1) > 0
        real[:, -1] = True
        if pad_id is _DEFAULT_PAD_ID and not real.all():
            warnings.warn(
                "the prompt starts with token 0, which is taken for padding because pad_id defaults to 0: "
                "pass pad_id=0 if that is meant, or else pad_id=-1 or a padding_mask",
                stacklevel=4,  # `torch.no_grad` adds a frame.
            )
        return real
    if torch.atleast_2d(padding_mask).shape != prompt.shape:
        raise ValueError(f"padding_mask {list(padding_mask.shape)} does not match prompt {list(prompt.shape)}")
    real = torch.atleast_2d(padding_mask).bool()
    if not real[:, -1].all():
        raise ValueError("padding_mask marks a row's last token as padding: pad on the left")
    return real


def _cache_dtype(model: TransformerDecoder) -> torch.dtype | None:
    caches = model._caches if isinstance(model, TransformerDecoder) else None
    return None if caches is None else caches.tensors.dtype


def _own(view: Tensor) -> Tensor:
    """Return a copy with fresh strides, so that a compiled step sees the same layout every time."""
    return view.clone(memory_format=torch.contiguous_format)


def _exponential(uniform: Tensor) -> Tensor:
    half_eps = torch.finfo(uniform.dtype).eps / 2
    return torch.where(uniform >= 1 - half_eps, half_eps, -uniform.log())


def _check_sampling(temperature: float, top_k: int | None) -> None:
    if not temperature >= 0:
        raise ValueError(f"temperature must be 0 or more, not {temperature}")
    if top_k is not None and top_k < 0:
        raise ValueError(f"top_k must not be negative, but is {top_k}")


def _sample(
    logits: Tensor, temperature: float, top_k: int | None, q: Tensor | None, backend: Backend,
    cache_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    _check_sampling(temperature, top_k)
    rows = logits.reshape(-1, logits.shape[-1])
    q = _exponential(torch.rand_like(logits, dtype=torch.float32)) if q is None else q.float().expand_as(logits)
    settings = torch.zeros(len(rows), 3, dtype=torch.float32, device=rows.device)
    settings[:, 0] += temperature
    settings[:, 0].clamp_(min=1e-5)
    settings[:, 1] = 1
    counters = torch.zeros_like(settings, dtype=torch.int64)
    counters[:, 0] = min(int(top_k or 0), rows.shape[1])
    draw = fused_sample(rows, settings, counters, q.reshape(rows.shape), backend=backend)
    if rows.is_cpu and not torch.compiler.is_compiling() and draw.logprobs.isnan().any():
        raise ValueError(f"a row of logits holds NaN or +inf, or nothing but -inf{overflow_advice(cache_dtype)}")
    return draw.tokens.int().view(*logits.shape[:-1], 1)
