"""The prefix index: a tree of the tokens whose state the pools still have, with one node for each page."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from lockstep.engine.cache.layout import Layout
from lockstep.engine.cache.pool import Pool
from lockstep.kernels.ops.adapters import NO_ADAPTER
from lockstep.kernels.ops.attention import PAGE
from lockstep.models.state import PagedState

GONE = -1  # This stands for a page that has been given back.
_tokens_of = attrgetter("tokens")


class Adapter(NamedTuple):
    """A loaded adapter. Each load has a version of its own, so a slot's next holder finds none of its prefixes."""

    slot: int
    version: int


BASE = Adapter(NO_ADAPTER, 0)  # This stands for the model alone.


class Key(NamedTuple):
    """All that shapes a prefix's state besides its tokens. Each key has a tree of its own."""

    scope: Hashable  # Who may find it: everyone while the cache has this version, or one family of jobs.
    layout: Layout
    context: tuple[int, ...]  # Each token of a bidirectional context depends on all of that context.
    adapter: Adapter = BASE


class Match(NamedTuple):
    """A prefix from which a sequence can go on."""

    length: int
    pages: list[list[int]]  # There is a list for each kind of paged state.
    snapshot: int | None
    seen: int  # How far the tokens were known. It is more than `length` if some of their state is missing.


class _Node:
    """A page's tokens. Only a full one has children, and no child's tokens are the start of its sibling's."""

    __slots__ = ("children", "key", "pages", "parent", "snapshots", "tokens")

    def __init__(self, parent: "_Node | None", tokens: tuple[int, ...], kinds: int, key: Key | None = None) -> None:
        self.parent, self.tokens, self.key = parent, tokens, key
        self.pages = [GONE] * kinds
        self.children: list[_Node] = []  # They are sorted, so the closest to some tokens is a neighbour of theirs.
        self.snapshots: dict[tuple[int, ...], int] = {}  # The recurrent state after these tokens of the next page.

    def closest(self, tokens: tuple[int, ...]) -> tuple["_Node | None", int]:
        """The child that starts with the most of `tokens`, and how many that is."""
        at = bisect_left(self.children, tokens, key=_tokens_of)
        best, most = None, 0
        for child in self.children[max(0, at - 1) : at + 1]:
            if (shared := len(tokens) if child.tokens == tokens else common_prefix(child.tokens, tokens)) > most:
                best, most = child, shared
        return best, most


class PrefixIndex:
    """A tree of known prefixes. It holds no unit: a pool takes one back when it needs it, and its node loses it."""

    def __init__(self, pages: Mapping[PagedState, Pool], snapshots: Pool | None) -> None:
        self._kinds, self._pools, self._snapshots = list(pages), list(pages.values()), snapshots
        self._roots: dict[Key, _Node] = {}

    def match(self, key: Key, tokens: Sequence[int], most: int) -> Match:
        """The longest prefix, of up to `most` tokens, for which every layer has what the next token needs."""
        node, path = self._roots.get(key), list[_Node]()
        length, snapshot, seen = 0, None, 0
        unbroken = [0] * len(self._kinds)  # For each kind, the page since which none has been missing.
        for start in range(0, most, PAGE):
            if node is None:
                break
            page = tuple(tokens[start : min(start + PAGE, most)])
            child, shared = node.closest(page)
            if child:
                path.append(child)
                seen = start + shared
                if GONE in child.pages:
                    unbroken = [
                        len(path) if own == GONE else old for own, old in zip(child.pages, unbroken, strict=True)
                    ]
            count = shared
            if self._snapshots:  # A sequence can go on only from where its recurrent state was kept.
                counts = range(shared if self._kinds else len(page), 0, -1) if node.snapshots else ()
                count = next((count for count in counts if page[:count] in node.snapshots), 0)
            end = start + count
            if count and all(kind.first_page(end) >= first for kind, first in zip(self._kinds, unbroken, strict=True)):
                length, snapshot = end, node.snapshots.get(page[:count])
            node = child if shared == PAGE else None
        del path[(length + PAGE - 1) // PAGE :]
        firsts = [kind.first_page(length) for kind in self._kinds]
        pages = [[GONE] * first + [node.pages[kind] for node in path[first:]] for kind, first in enumerate(firsts)]
        return Match(length, pages, snapshot, seen)

    def add(self, key: Key, tokens: Sequence[int], pages: list[list[int]], snapshots: Mapping[int, int]) -> None:
        """List a sequence's `pages`, and its `snapshots` by their lengths. All of `tokens` must have been computed.

        They replace equal ones, so that a node's page is never older, and never taken back sooner, than its children's.
        """
        node = self._roots.setdefault(key, _Node(None, (), len(self._kinds), key))
        path = [node]
        for number, start in enumerate(range(0, len(tokens), PAGE)):
            page = tuple(tokens[start : start + PAGE])
            child, shared = node.closest(page)
            if child is None or shared < min(len(page), len(child.tokens)):
                insort(node.children, child := _Node(node, page, len(self._kinds)), key=_tokens_of)
            if len(page) >= len(child.tokens):
                self._set_pages(child, page, [own[number] for own in pages])
            path.append(node := child)
        for length, snapshot in snapshots.items():
            number = (length - 1) // PAGE
            self._set_snapshot(path[number], tuple(tokens[number * PAGE : length]), snapshot)
        self._prune(node)

    def clear(self, scope: Hashable = None) -> None:
        """Forget everything, or the prefixes of one `scope`."""
        nodes = [root for key, root in self._roots.items() if scope in (None, key.scope)]
        for node in nodes:
            nodes += node.children
        for node in reversed(nodes):
            for pool, page in zip(self._pools, node.pages, strict=True):
                pool.unlist(page)
            for snapshot in list(node.snapshots.values()):
                assert self._snapshots
                self._snapshots.unlist(snapshot)

    def _set_pages(self, node: _Node, tokens: tuple[int, ...], pages: list[int]) -> None:
        grows, node.tokens = len(tokens) > len(node.tokens), tokens
        for kind, (pool, old, new) in enumerate(zip(self._pools, node.pages, pages, strict=True)):
            if new != old and (new != GONE or grows):
                pool.unlist(old, tell=False)
                node.pages[kind] = new
                if new != GONE:
                    pool.enlist(new, partial(self._lose_page, node, kind))

    def _set_snapshot(self, node: _Node, tokens: tuple[int, ...], snapshot: int) -> None:
        assert self._snapshots
        if (old := node.snapshots.get(tokens, GONE)) != snapshot:
            self._snapshots.unlist(old, tell=False)
            node.snapshots[tokens] = snapshot
            self._snapshots.enlist(snapshot, partial(self._lose_snapshot, node, tokens))

    def _lose_page(self, node: _Node, kind: int) -> None:
        node.pages[kind] = GONE
        self._prune(node)

    def _lose_snapshot(self, node: _Node, tokens: tuple[int, ...]) -> None:
        del node.snapshots[tokens]
        self._prune(node)

    def _prune(self, node: _Node) -> None:
        """Remove `node` if it leads to nothing, and then its parent in the same way."""
        while not (node.children or node.snapshots) and node.pages.count(GONE) == len(node.pages):
            if node.parent is None:
                assert node.key
                del self._roots[node.key]
                return
            del node.parent.children[bisect_left(node.parent.children, node.tokens, key=_tokens_of)]
            node = node.parent


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both start with. It bisects, because comparing slices is far quicker than a loop in Python."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
