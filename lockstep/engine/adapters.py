"""The names of the loaded adapters, and the slots that they have."""

import itertools
from typing import Any

from lockstep.engine.cache.prefixes import BASE, Adapter
from lockstep.kernels.ops.adapters import Adapters
from lockstep.models.adapters.bank import AdapterBank
from lockstep.models.adapters.fitting import Fitted
from lockstep.support.errors import blaming

DEFAULT = "default"  # As in PEFT, this is the name of the adapter that a model is loaded with.


def check_adapter_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be the name of an adapter, not {type(value).__name__}")
    if not value:
        raise ValueError(f"{name} must be the name of an adapter, but it is empty")
    return value


class LoadedAdapters:
    """Any thread may read it. Only the compute thread changes it, and then it replaces `by_name` whole."""

    def __init__(self, bank: AdapterBank | None = None, has_default: bool = False) -> None:
        self.bank, self._has_default = bank, has_default
        self.by_name: dict[str, Adapter] = {}
        self._versions = itertools.count(1)

    @property
    def max_rank(self) -> int:
        return self.bank.room.max_rank if self.bank else 0

    def find(self, name: str | None) -> Adapter:
        """What a request that names this runs with. That cannot change between its start and its end."""
        loaded = self.by_name
        if name is None:
            return loaded.get(DEFAULT, BASE) if self._has_default else BASE
        with blaming("adapter"):
            if check_adapter_name("adapter", name) not in loaded:
                known = f"the loaded ones are {', '.join(map(repr, loaded))}" if loaded else "none is loaded"
                raise ValueError(f"there is no adapter {name!r:.200}: {known}")
        return loaded[name]

    def of_one_row(self, adapter: Adapter) -> Adapters | None:
        """What the model is given for a product outside the step."""
        if self.bank is None or adapter is BASE:
            return None
        slots = self.bank.table.new_tensor([adapter.slot])
        return self.bank.adapters(slots, in_use=slots)

    def may_be_in_use(self, name: str) -> bool:
        return name in self.by_name or (self._has_default and name == DEFAULT)

    def slot_for(self, name: str) -> int:
        loaded, slots = self.by_name, self.bank.room.slots if self.bank else 0
        if name in loaded:
            return loaded[name].slot
        if len(loaded) == slots:
            advice = "unload one, or load" if loaded else "load"
            raise ValueError(f"there is room for {slots} adapters: {advice} the model with a larger max_loras")
        return min(set(range(slots)) - {adapter.slot for adapter in loaded.values()})

    def put(self, name: str, fitted: Fitted) -> None:
        slot = self.slot_for(name)
        assert self.bank
        fitted.check_copies()
        self.bank.write(slot, fitted.table, fitted.weights)
        self.by_name = self.by_name | {name: Adapter(slot, next(self._versions))}

    def remove(self, name: str) -> None:
        slot = self.find(name).slot
        assert self.bank
        self.by_name = {other: adapter for other, adapter in self.by_name.items() if other != name}
        self.bank.clear(slot)
