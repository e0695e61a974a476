// Cuts attention into items of work. No choice that is made here changes a bit.
//
// A tile is a few rows of queries whose sums fit the registers. A block is a run of one sequence's tiles, which read
// the keys together. An item is one block of one key head, or if those are too few for the threads, one span of that.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "../kernels.h"
#include "../team.h"

namespace lockstep {

constexpr int kSpan = 256;  // Keys that share a softmax. This one is part of the arithmetic, and cannot be tuned.
constexpr int kSpanPages = kSpan / kPage;
constexpr int kTileRows = 6;

// These can be tuned.
constexpr int kMostTiles = 16;     // A block has up to this many, whose queries and scores should stay in the L2 cache.
constexpr int kEnoughTiles = 4;    // Rather than have fewer in a block, threads share its spans.
constexpr int kItemsPerThread = 4;
constexpr int kKeysWorthSharing = 128;  // With fewer, waiting for other threads costs more than they save.

struct Range {
  int64_t begin, end;

  bool is_empty() const { return begin >= end; }
  int64_t size() const { return end - begin; }
  Range operator&(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Range operator|(Range other) const { return {std::min(begin, other.begin), std::max(end, other.end)}; }
  Range in_units_of(int64_t unit) const { return {begin / unit, divide_up(end, unit)}; }
};

inline Range pages_of(int64_t span) { return {span * kSpanPages, (span + 1) * kSpanPages}; }

// So many queries share a key head.
inline int64_t group_of(const Attention& op) { return op.queries / op.kv_heads; }

inline Range keys_seen_by(const Attention& op, int64_t token) {
  const Place& place = op.places[token];
  return {op.window ? std::max<int64_t>(0, place.index + 1 - op.window) : 0, place.end};
}

struct Tile {
  Range rows;
  Range keys;  // Those that any of its rows may see.
};

struct Block {
  std::span<const Tile> tiles;
  Range keys;

  Range rows() const { return {tiles.front().rows.begin, tiles.back().rows.end}; }
  Range spans() const { return keys.is_empty() ? Range{} : keys.in_units_of(kSpan); }
};

class Plan {
 public:
  // Later tokens see more keys, and come first. So the items that are left to even out the threads are the small ones.
  std::vector<Block> blocks;
  int64_t most_rows, most_spans;  // Of any block.
  bool is_by_span;
  bool is_independent;  // True if each block is one token of a sequence of its own. None then waits for another's key.

  void make(const Attention& op) {
    int64_t longest = 1;
    for (int64_t token = 0; token < op.tokens; ++token) longest = std::max(longest, keys_seen_by(op, token).size());
    const int64_t spans = divide_up(longest, kSpan), wanted = team_size() > 1 ? kItemsPerThread * team_size() : 1;
    const int64_t rows_per_thread = divide_up(op.tokens * op.queries * spans, team_size());
    cut_tiles(op, longest < kKeysWorthSharing ? kTileRows : std::min<int64_t>(rows_per_thread, kTileRows));

    const int64_t tiles = tiles_.size() * op.kv_heads;
    const int64_t least = std::clamp<int64_t>(tiles * spans / wanted, 1, kEnoughTiles);
    cut_blocks(op.mask ? 1 : std::clamp<int64_t>(tiles / wanted, least, kMostTiles));
    is_by_span = most_spans > 1 && int64_t(blocks.size()) * op.kv_heads < wanted;
    is_independent = !is_by_span && has_lone_tokens(op);
  }

 private:
  void cut_tiles(const Attention& op, int64_t rows) {
    tiles_.clear(), runs_.clear();
    const Place* places = op.places;
    const int64_t group = group_of(op);
    for (int64_t token = 0, next; token < op.tokens; token = next) {
      // Masked tokens stay apart: a value hidden from one of them has to be skipped, not multiplied by 0.
      for (next = token + 1; next < op.tokens && !op.mask; ++next)
        if (places[next].table != places[token].table || places[next].index != places[next - 1].index + 1) break;
      if (places[token].table < 0) continue;
      const int64_t first = tiles_.size();
      for (int64_t row = token * group; row < next * group; row += rows) {
        Tile tile{{row, std::min(row + rows, next * group)}, keys_seen_by(op, row / group)};
        for (int64_t own = row / group + 1; own * group < tile.rows.end; ++own)
          tile.keys = tile.keys | keys_seen_by(op, own);
        tiles_.push_back(tile);
      }
      runs_.push_back({first, int64_t(tiles_.size())});
    }
  }

  void cut_blocks(int64_t most_tiles) {
    blocks.clear();
    most_rows = most_spans = 0;
    for (const Range& run : runs_) {
      const int64_t count = divide_up(run.size(), most_tiles);
      const auto start_of = [&](int64_t number) { return tiles_.data() + run.begin + run.size() * number / count; };
      for (int64_t number = count - 1; number >= 0; --number) {
        Block block{{start_of(number), start_of(number + 1)}, start_of(number)->keys};
        for (const Tile& tile : block.tiles) block.keys = block.keys | tile.keys;
        most_rows = std::max(most_rows, block.rows().size()), most_spans = std::max(most_spans, block.spans().size());
        blocks.push_back(block);
      }
    }
  }

  bool has_lone_tokens(const Attention& op) const {
    if (int64_t(blocks.size()) != op.tokens || runs_.size() != blocks.size() || op.tokens > 64) return false;
    for (int64_t token = 0; token < op.tokens; ++token)
      for (int64_t other = 0; other < token; ++other)
        if (op.places[other].table == op.places[token].table) return false;
    return true;
  }

  std::vector<Tile> tiles_;
  std::vector<Range> runs_;  // The tiles of consecutive tokens of one sequence.
};

}  // namespace lockstep
