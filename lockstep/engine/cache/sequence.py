"""A sequence of tokens, and the state that the model has computed for them."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Self

from lockstep.engine.cache.layout import CAUSAL, Layout
from lockstep.engine.cache.pool import Pool
from lockstep.engine.cache.prefixes import BASE, GONE, Adapter, Key
from lockstep.engine.cache.storage import Cache
from lockstep.kernels.ops.attention import PAGE
from lockstep.kernels.ops.convolution import NONE, ZEROS
from lockstep.models.state import PagedState
from lockstep.support.sizes import divide_up

# A chat's next turn may part from this one a few tokens before the prompt's end. The templates of reasoning models
# end a prompt with the start of a thought, and leave that out once the turn is over.
_GENERATION_PROMPT = 8


@dataclass(eq=False)
class Owner:
    """A job, as the cache knows it. Its sequences are released when it ends."""

    family: Hashable = None  # The jobs of a family, such as a prompt's samples, share prefixes even if no others do.
    arrival: int = 0
    reused: int = 0  # So many of the caller's tokens were taken over from the prefix index, and not computed.
    sequences: dict["Sequence", None] = field(default_factory=dict)


class Sequence:
    """A decoding method uses `append`, `truncate`, `fork` and `release`. The rest is for the scheduler.

    The tokens are the truth, and the state of the first `computed` of them is only a saving. It can be taken away
    between any two passes, since computing it again gives the same bits. So no method needs to know whether its
    model can be cut back, or whether the pool is full.
    """

    def __init__(
        self, cache: Cache, owner: Owner, tokens: Iterable[int] = (), layout: Layout = CAUSAL, adapter: Adapter = BASE
    ) -> None:
        self.cache, self.owner, self.layout, self.adapter = cache, owner, layout, adapter
        self.tokens, self.computed = list(tokens), 0
        self.is_ahead = False  # True while it holds the state of a guessed token after those. See `place_guess`.
        scope = cache.version if cache.shares_prefixes else owner.family
        self.key = None if scope is None else Key(scope, layout, tuple(self.tokens[: layout.context]), adapter)
        self._settled = len(self.tokens)  # It is not expected to be cut shorter than this.
        self._pages: list[list[int]] = [[] for _ in cache.pages]
        self._entered = 0  # So many of those are in its page table.
        self._published = 0  # So many of its full pages have been put in the prefix index.
        self._snapshots: dict[int, int] = {}  # For some lengths, the recurrent state after that many tokens.
        self._next_snapshot: int | None = None
        self._wanted_snapshots: set[int] = set()
        owner.sequences[self] = None

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def reusable(self) -> int:
        """How many of its tokens a feed could now take over from earlier sequences."""
        return 0 if self.key is None else self.cache.index.match(self.key, self.tokens, len(self.tokens)).length

    def append(self, tokens: Iterable[int], tentative: bool = False) -> None:
        """Add tokens, for the next feed to compute. `tentative` ones can later be cut off at no cost."""
        self.tokens += tokens
        if not tentative:
            self._settled = len(self.tokens)

    def truncate(self, length: int) -> int:
        """Keep the first `length` tokens. The result says how many of them are still computed."""
        del self.tokens[length:]
        self._settled = min(self._settled, length)
        self.rewind(length)
        return self.computed

    def fork(self) -> Self:
        """An equal sequence that shares this one's state. A shared last page is copied when they part in it."""
        child = type(self)(self.cache, self.owner, self.tokens, self.layout, self.adapter)
        pages = [own[: divide_up(self.computed, PAGE)] for own in self._pages]
        child._adopt(self.computed, pages, self._snapshots.get(self.computed))
        child.key, child._published = self.key, self._published
        return child

    def release(self, keep: bool = True) -> None:
        """End the sequence. With `keep`, later ones can find its state until the memory is needed."""
        self.evict(keep)
        del self.owner.sequences[self]

    # What follows is for the scheduler. For each pass it calls `reuse`, `reserve`, `place` and then `advance`.

    @property
    def holds_state(self) -> bool:
        return bool(self.computed or any(self._pages) or self._next_snapshot is not None)

    def reuse(self, most: int) -> int:
        """Take over the longest known prefix, of up to `most` tokens. The result says how many that saves."""
        if self.key is None or most <= self.computed:
            return 0
        match, before = self.cache.index.match(self.key, self.tokens, most), self.computed
        # Another sequence may well come this way again: to where this one leaves the known path, or to its end.
        self.want_snapshot(match.seen)
        self.want_snapshot(most)
        if match.length > before and match.length >= self.layout.context:
            self._adopt(match.length, match.pages, match.snapshot)
        if most - _GENERATION_PROMPT >= self.computed + PAGE:
            self.want_snapshot(most - _GENERATION_PROMPT)
        return self.computed - before

    def want_snapshot(self, length: int) -> None:
        """Ask that the recurrent state after `length` tokens be put in the prefix index, if there is room."""
        if self.cache.snapshots and length > self.computed:
            self._wanted_snapshots.add(length)

    def reserve(self, count: int) -> bool:
        """Get the memory to compute `count` more tokens. It is refused unless the tokens after those would fit too."""
        cache, start, stop = self.cache, self.computed, self.computed + count
        if cache.plain_pool and stop >= len(self.tokens) and self._extend_last_page(cache.plain_pool, count):
            return True
        for (kind, pool), pages in zip(cache.pages.items(), self._pages, strict=True):
            if kind.window:
                self._give_back(pool, pages, kind.first_page(min(start, self._settled)))
            needed = divide_up(stop if kind.window else max(stop, len(self.tokens)), PAGE) - len(pages)
            if needed + (self._must_copy(pool, pages) and pool.holders[pages[start // PAGE]] > 1) > pool.available:
                return False
        if not self._reserve_snapshot():
            return False
        for (kind, pool), pages in zip(cache.pages.items(), self._pages, strict=True):
            while len(pages) * PAGE < stop:
                pages.append(cache.take_page(pool, len(pages)))
            if self._must_copy(pool, pages):
                self._own_last_page(kind, pool, pages)
            for number in range(start // PAGE, divide_up(stop, PAGE)):
                pool.filled[pages[number]] = min(PAGE, stop - number * PAGE)
        return True

    def place(self, count: int) -> list[int]:
        """The handovers of the `count` reserved tokens, as a flat list. It takes the snapshots that they write."""
        pool, start, stop = self.cache.snapshots, self.computed, self.computed + count
        handovers = [NONE, NONE] * count
        if pool:
            assert self._next_snapshot is not None
            self._snapshots[stop], self._next_snapshot = self._next_snapshot, None
            handovers[0], handovers[-1] = self._snapshots[start] if start else ZEROS, self._snapshots[stop]
            for length in sorted({*range(self._settled, stop), *self._wanted_snapshots}):
                if start < length < stop and pool.available:
                    handovers[2 * (length - start) - 1] = self._snapshots[length] = pool.take()
        return handovers

    def place_guess(self) -> list[int] | None:
        """Reserve and place a token that is yet to be appended, if the memory is there. All others must be computed.

        `settle_guess` follows once the token is known. Whatever cuts the sequence before then drops the guess.
        """
        self.is_ahead = self.computed < self.cache.capacity and self.reserve(1)
        return self.place(1) if self.is_ahead else None

    def settle_guess(self, was_right: bool) -> None:
        if was_right:
            self.is_ahead = False
            self.advance(1, publish=False)
        else:
            self._cut(self.computed)

    def table(self) -> int:
        """Bring the sequence's row of the page tables up to date, and return that row's number."""
        table, had_it = self.cache.table_of(self)
        start, stop = self._entered if had_it else 0, len(self._pages[0]) if self._pages else 0
        if start < stop:
            self.cache.write_table(table, self._pages, start)
        self._entered = stop
        return table

    def advance(self, count: int, publish: bool) -> None:
        """Take note that a pass has computed the reserved tokens."""
        self.computed += count
        if publish:
            self._publish()
        if len(self._snapshots) > 1:  # It needs the last snapshot that is certain to stay, and those after it.
            floor = max((length for length in self._snapshots if length <= self._settled), default=0)
            self._drop_snapshots([length for length in self._snapshots if length < floor])

    def rewind(self, length: int) -> None:
        """Forget the state beyond `length` tokens, and as much more as the layers cannot do without."""
        if length >= self.computed:
            return
        if self.cache.snapshots:
            length = max((own for own in self._snapshots if own <= length), default=0)
        for kind, pages in zip(self.cache.pages, self._pages, strict=True):
            if pages[kind.first_page(length)] == GONE:
                length = 0
        self._cut(length if length >= self.layout.context else 0)

    def evict(self, keep: bool = True) -> None:
        """Give up all the state, but not the tokens."""
        if keep:
            self._publish()
        self._cut(0)
        self.cache.free_table(self)

    def _publish(self) -> None:
        if self.key is not None and self.computed:
            snapshots = {length: own for length, own in self._snapshots.items() if length <= self.computed}
            self.cache.index.add(self.key, self.tokens[: self.computed], self._pages, snapshots)
            self._published = self.computed // PAGE

    def _adopt(self, length: int, pages: list[list[int]], snapshot: int | None) -> None:
        for pool, own in zip(self.cache.pages.values(), pages, strict=True):
            for page in own:
                if page != GONE:
                    pool.hold(page)
        if self.cache.snapshots and snapshot is not None:
            self.cache.snapshots.hold(snapshot)
        self._cut(0)
        self.computed, self._pages, self._snapshots = length, pages, {} if snapshot is None else {length: snapshot}

    def _cut(self, length: int) -> None:
        kept = divide_up(length, PAGE)
        for pool, pages in zip(self.cache.pages.values(), self._pages, strict=True):
            while len(pages) > kept:  # Releasing from the end makes a prefix lose its last page first.
                if (page := pages.pop()) != GONE:
                    pool.drop(page)
        self._drop_snapshots([own for own in self._snapshots if own > length])
        if self.cache.snapshots and self._next_snapshot is not None:
            self.cache.snapshots.drop(self._next_snapshot)
        self.computed, self._entered, self._next_snapshot = length, min(self._entered, kept), None
        self._published = min(self._published, length // PAGE)
        self.is_ahead = False

    def _give_back(self, pool: Pool, pages: list[int], first_needed: int) -> None:
        if self._published < first_needed:
            self._publish()  # This is the last chance to list these pages. It happens once in a window's length.
        start = first_needed
        while start and pages[start - 1] != GONE:
            start -= 1
        for number in range(start, first_needed):
            pool.drop(pages[number])
            pages[number] = GONE

    def _extend_last_page(self, pool: Pool, count: int) -> bool:
        """A short cut for most steps of decoding, in which new tokens follow right after a page's content."""
        number, offset = divmod(self.computed, PAGE)
        if 0 < offset <= PAGE - count and pool.filled[page := self._pages[0][number]] == offset:
            pool.filled[page] += count
            return True
        return False

    def _must_copy(self, pool: Pool, pages: list[int]) -> bool:
        """A shared page is written in place by the first holder that goes on from where its content ends."""
        number, offset = divmod(self.computed, PAGE)
        return offset > 0 and pool.filled[pages[number]] != offset and pool.is_shared(pages[number])

    def _own_last_page(self, kind: PagedState, pool: Pool, pages: list[int]) -> None:
        number = self.computed // PAGE
        if not pool.available:  # Then only the index shares it, as `reserve` has checked.
            pool.unlist(pages[number])
            return
        shared, pages[number] = pages[number], self.cache.take_page(pool, number)
        self.cache.copy_page(kind, shared, pages[number])
        pool.drop(shared)
        self._entered = min(self._entered, number)

    def _reserve_snapshot(self) -> bool:
        pool = self.cache.snapshots
        if pool and self._next_snapshot is None:
            if not pool.available:  # Its own earlier snapshots are a comfort, and not a need.
                self._drop_snapshots([length for length in self._snapshots if length != self.computed])
            if not pool.available:
                return False
            self._next_snapshot = pool.take()
        return True

    def _drop_snapshots(self, lengths: list[int]) -> None:
        for length in lengths:
            assert self.cache.snapshots
            self.cache.snapshots.drop(self._snapshots.pop(length))
