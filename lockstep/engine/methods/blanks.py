"""GLM's blank filling. Generating and scoring both frame their contexts here, so their log-probabilities agree."""

from dataclasses import dataclass, replace

from lockstep.engine.api.requests import Framing, Prompt, Text, encode_continuation, encode_prompt
from lockstep.engine.cache.layout import CAUSAL, Layout
from lockstep.engine.runtime import Runtime
from lockstep.models.checkpoint.special_ids import SpecialIds
from lockstep.support.checks import flag
from lockstep.text.tokenizer import Tokenizer

SHORT_MASK, LONG_MASK, START, END = "[MASK]", "[gMASK]", "<|startofpiece|>", "<|endofpiece|>"


@dataclass(frozen=True)
class BlankFilling(Framing):
    """Frames a context up to where the answer begins, and appends a blank if there is none."""

    task_mask: bool = False
    unidirectional: bool = False

    extra_tokens = 2  # A mask and a start token come on top of a context.

    def __call__(self, runtime: Runtime, prompt: Prompt, context: list[int]) -> tuple[list[int], Layout]:
        task_mask, unidirectional = flag("task_mask", self.task_mask), flag("unidirectional", self.unidirectional)
        config = runtime.model.config
        if not config.prefix_lm:
            raise ValueError("blank filling needs a GLM model")
        tokenizer, start = runtime.require_tokenizer("blank filling"), _marker(runtime, START)
        masks = {tokenizer.token_id(name) for name in (SHORT_MASK, LONG_MASK)}
        blank = next((index for index, token in enumerate(context) if token in masks), None)
        if blank is None and isinstance(prompt, str) and tokenizer.suffix:  # The text goes on, so it must stay open.
            context = context[: -len(tokenizer.suffix)]
        if blank is not None and (task_mask or unidirectional):
            raise ValueError("a context that holds a mask token takes neither task_mask nor unidirectional")
        if unidirectional and not task_mask:
            raise ValueError("unidirectional needs task_mask")

        two_dimensional = len(config.position_tables) == 2
        if unidirectional:
            layout = Layout(context=1, advancing=False) if two_dimensional else CAUSAL
            return [_marker(runtime, LONG_MASK), start, *context], layout
        if blank is None:
            blank, counts_on = len(context), task_mask or config.unified_multitask_encoding
            context = [*context, _marker(runtime, LONG_MASK if task_mask else SHORT_MASK)]
        else:
            counts_on = context[blank] != _marker(runtime, SHORT_MASK)
        return [*context, start], Layout(len(context), blank, advancing=counts_on and not two_dimensional)

    def encode_pair(self, runtime: Runtime, context: Prompt, continuation: Text) -> tuple[list[int], list[int]]:
        """An empty answer is scored as the token that ends one."""
        return encode_prompt(runtime, context), encode_continuation(runtime, continuation) or [_marker(runtime, END)]


def framing_for(runtime: Runtime, task_mask: bool = False, unidirectional: bool = False) -> Framing:
    """Blank filling if the model or the arguments call for it, and otherwise the usual framing."""
    fills = flag("task_mask", task_mask) | flag("unidirectional", unidirectional) | runtime.model.config.prefix_lm
    return BlankFilling(task_mask, unidirectional) if fills else Framing()


def with_end_of_answer(special: SpecialIds, tokenizer: Tokenizer) -> SpecialIds:
    end = tokenizer.token_id(END)
    return special if end is None else replace(special, eos=special.eos | {end})


def _marker(runtime: Runtime, name: str) -> int:
    token = runtime.require_tokenizer("blank filling").token_id(name)
    if token is None or token >= runtime.vocab_size:
        raise ValueError(f"this model has no {name} token")
    return token
