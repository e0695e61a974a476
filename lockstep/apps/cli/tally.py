"""Counts the results of a job, and tells the user what went wrong in it."""

from dataclasses import dataclass, field

from lockstep.apps.batch.columns import PROMPT_FLAG
from lockstep.apps.batch.rows import Fields, Row
from lockstep.apps.batch.tasks import Task
from lockstep.apps.cli.console import note
from lockstep.apps.cli.replies import is_silent


@dataclass
class Tally:
    task: Task
    input_name: str
    kept: int = 0  # These rows were in the output before this run.
    done: int = 0
    failures: int = 0
    silent: int = 0
    tokens: int = 0
    _warned: set[str] = field(default_factory=set)

    @property
    def rows(self) -> int:
        return self.kept + self.done

    def add(self, row: Row, result: Fields) -> None:
        """Count a result. This warns of the first bad row, and once of each setting that is ignored."""
        warnings = [text for text in self.task.ignored_settings(row.fields) if text not in self._warned]
        self._warned.update(warnings)
        if "error" in result and not self.failures:
            lacks_prompt = not row.fault and row.fields.keys().isdisjoint(self.task.columns.prompts)
            warnings.append(result["error"] + f": name the key with {PROMPT_FLAG}" * lacks_prompt)
        for text in warnings:
            note(f"warning: {self.input_name}, {row.place}: {text}")
        self.done += 1
        self.failures += "error" in result
        if "text" in result and not self.task.chats and row.fields.get("messages") is None:
            self.silent += is_silent(result["text"], result["finish_reason"])
        parts = result.get("completions") or result.get("scores") or [result]
        self.tokens += sum(len(part.get("token_ids", ())) for part in parts)

    def report(self, seconds: float) -> None:
        if self.silent:
            note(f"{_count(self.silent)} ended at once, with no text: a chat model needs --chat for a question")
        counts = _count(self.rows) + f", {self.kept} of them from before" * bool(self.kept)
        counts += f", {self.failures} failed" * bool(self.failures)
        note(f"{counts}; {self.tokens} tokens in {seconds:.1f} s, {self.tokens / max(seconds, 1e-9):.1f} tokens/s")


def _count(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows} rows"
