"""What runs inside an actor: one engine and one task."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from lockstep import Engine
from lockstep.apps.batch.rows import Fields, Row
from lockstep.apps.batch.tasks import Pending, Task


class _Hidden:
    """Ray Data may write a stage's arguments to its event logs. Of this one it learns only the type."""

    def __init__(self, value: Any) -> None:
        self.value = value


class EngineWorker:
    """The model loads at the first call, whose caller then gets any error. Ray would retry a failed constructor."""

    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        self._task, self._options = task, options
        self._loading = threading.Lock()
        self._loaded: Engine | None = None

    def stats(self) -> dict[str, Any]:
        return self._engine().stats()

    def run(self, row: Row) -> Fields:
        return self.start(row).result()

    def start(self, row: Row) -> Pending:
        return self._task.start(self._engine(), row)

    def _engine(self) -> Engine:
        with self._loading:
            if self._loaded is None:
                options = {name: own.value if isinstance(own, _Hidden) else own for name, own in self._options.items()}
                engine = Engine.load(**options)
                self._task.check(engine)
                self._loaded = engine
            return self._loaded


def worker_options(options: Mapping[str, Any], threads: int) -> dict[str, Any]:
    """Workers have another working directory, so files and folders are given to them by their full paths."""
    paths = {
        name: os.path.expanduser(path)
        for name in ("model", "draft", "lora", "tokenizer", "cache_dir")
        if isinstance(path := options.get(name), str | os.PathLike) and path
    }
    local = {name: os.path.abspath(path) for name, path in paths.items() if name == "cache_dir" or os.path.exists(path)}
    token = {"token": _Hidden(options["token"])} if options.get("token") else {}
    return {**options, **local, **token, "threads": threads}
