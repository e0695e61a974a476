"""Lays out a context for GLM's blank filling. Generating and scoring share this, so their log-probabilities agree."""

from lockstep.engine.layout import CAUSAL, Layout
from lockstep.engine.runtime import Runtime

SHORT_MASK, LONG_MASK, START, END = "[MASK]", "[gMASK]", "<|startofpiece|>", "<|endofpiece|>"


def marker(runtime: Runtime, name: str) -> int:
    token = runtime.require_tokenizer("blank filling").token_id(name)
    if token is None or token >= runtime.vocab_size:
        raise ValueError(f"this model has no {name} token")
    return token


def has_blank(runtime: Runtime, context: list[int]) -> bool:
    return _find_blank(runtime, context) is not None


def frame(runtime: Runtime, context: list[int], task_mask: bool, unidirectional: bool) -> tuple[list[int], Layout]:
    """The tokens up to where the answer begins, and their layout. A blank is appended if there is none."""
    config = runtime.model._config
    if not config.prefix_lm:
        raise ValueError("blank filling needs a GLM model")
    blank, start = _find_blank(runtime, context), marker(runtime, START)
    if blank is not None and (task_mask or unidirectional):
        raise ValueError("a context that holds a mask token takes neither task_mask nor unidirectional")
    if unidirectional and not task_mask:
        raise ValueError("unidirectional needs task_mask")
    two_dimensional = len(config.position_tables) == 2
    if unidirectional:
        layout = Layout(context=1, advancing=False) if two_dimensional else CAUSAL
        return [marker(runtime, LONG_MASK), start, *context], layout
    if blank is None:
        blank, counts_on = len(context), task_mask or config.unified_multitask_encoding
        context = [*context, marker(runtime, LONG_MASK if task_mask else SHORT_MASK)]
    else:
        counts_on = context[blank] != marker(runtime, SHORT_MASK)
    return [*context, start], Layout(len(context), blank, advancing=counts_on and not two_dimensional)


def _find_blank(runtime: Runtime, context: list[int]) -> int | None:
    masks = {runtime.require_tokenizer("blank filling").token_id(name) for name in (SHORT_MASK, LONG_MASK)}
    return next((index for index, token in enumerate(context) if token in masks), None)
