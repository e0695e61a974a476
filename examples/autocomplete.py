"""Editor autocomplete: every key press cancels the last suggestion and starts one with a budget of 100 ms.

The engine keeps the document's prefix, also after a cancellation, so a key press pays only for its new tokens.

    python examples/autocomplete.py [MODEL]
"""

import asyncio
import statistics
import sys
import time
from collections.abc import Callable

from lockstep import Engine, SamplingParams

DOCUMENT = "Dear Sam,\n\nThank you for the tea. "
TYPED = "It came on a cold morning, and I drank it by the sea"


class Autocomplete:
    """Calls `show(text, suggestion)` each time that the suggestion for the latest text grows."""

    def __init__(self, engine: Engine, show: Callable[[str, str], object], budget: float = 0.1) -> None:
        self.engine, self.show = engine, show
        self.params = SamplingParams(max_tokens=16, temperature=0, stop="\n", timeout=budget)
        self.task: asyncio.Task[None] | None = None
        self.waits: list[float] = []  # Seconds to the first token, for the key presses that got one.

    def on_key(self, text: str) -> None:
        if self.task:
            self.task.cancel()  # That cancels its request too, within one step.
        self.task = asyncio.create_task(self._suggest(text, time.perf_counter()))

    async def _suggest(self, text: str, pressed: float) -> None:
        suggestion, answered = "", False
        async with self.engine.astream(text, self.params) as stream:
            async for chunk in stream:
                if chunk.token_ids and not answered:
                    answered = True
                    self.waits.append(time.perf_counter() - pressed)
                if chunk.text:
                    suggestion += chunk.text
                    self.show(text, suggestion)


async def type_letter(editor: Autocomplete, interval: float = 0.06) -> None:
    for length in range(1, len(TYPED) + 1):
        editor.on_key(DOCUMENT + TYPED[:length])
        await asyncio.sleep(interval)
    await editor.task


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    suggestions: dict[str, str] = {}
    with Engine.load(model, weights="int8") as engine:
        editor = Autocomplete(engine, suggestions.__setitem__)
        asyncio.run(type_letter(editor))
    for text, suggestion in suggestions.items():
        print(f"{text.removeprefix(DOCUMENT)}▏{suggestion}")
    print(f"{len(editor.waits)} of {len(TYPED)} key presses got a token in time")
    if len(editor.waits) > 1:
        cuts = statistics.quantiles(editor.waits, n=100, method="inclusive")
        print(f"Time to first token: p50 {1e3 * cuts[49]:.1f} ms, p99 {1e3 * cuts[98]:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
