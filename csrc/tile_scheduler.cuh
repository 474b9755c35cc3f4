// Divides a prefill kernel's work among its clusters of two blocks. A span is one request's queries in this step.
//
// Before it includes this file, the kernel defines GROUP (the query heads for each KV head), TILE (the tokens in a
// stage), WORK_ROWS (the rows that a cluster takes at a time) and KV_BYTES (one KV head's K and V for one token).

constexpr int L2_HEADS = (16 << 20) / KV_BYTES;  // how many of those stay in L2

// WORK_ROWS rows of one span and one KV head. A row is one query head of one token, as with FlashAttention's
// pack_gqa.
struct WorkTile {
  int query_start, queries, key_start, length;  // of the span
  int kv_head, first_row;
  int first_tile, end_tile;  // the tiles of K and V that the rows attend to

  INLINE int position(int row) const { return length - queries + min(row / GROUP, queries - 1); }
};

// Hands a cluster its work. Within a span the longest work comes first, and every other wave goes through the clusters
// backwards, which evens out their loads.
struct TileScheduler {
  const int *query_starts, *key_starts, *lengths;
  int spans, kv_heads, window, clusters;
  int wave = 0, span = 0, span_first_index = 0;

  INLINE bool next(WorkTile& work) {
    const int cluster = blockIdx.x / 2;
    const int index = wave * clusters + (wave % 2 ? clusters - 1 - cluster : cluster);
    for (++wave; span < spans; ++span) {
      work.query_start = query_starts[span], work.queries = query_starts[span + 1] - work.query_start;
      const int m_blocks = (work.queries * GROUP + WORK_ROWS - 1) / WORK_ROWS, in_span = index - span_first_index;
      if (in_span >= m_blocks * kv_heads) {
        span_first_index += m_blocks * kv_heads;
        continue;
      }
      work.key_start = key_starts[span], work.length = lengths[span];
      // Taken head by head, a context that is too long for L2 is read from memory only once. But the work is then not
      // sorted by length, so the clusters' loads even out only if its lengths differ little.
      const bool by_head = work.length * kv_heads > L2_HEADS && work.length > 4 * work.queries;
      work.kv_head = by_head ? in_span / m_blocks : in_span % kv_heads;
      work.first_row = (m_blocks - 1 - (by_head ? in_span % m_blocks : in_span / kv_heads)) * WORK_ROWS;
      work.first_tile = max(work.position(work.first_row) - window + 1, 0) / TILE;
      work.end_tile = work.position(work.first_row + WORK_ROWS - 1) / TILE + 1;
      return true;
    }
    return false;
  }
};

// How many clusters take work. If `reserve_sms` says so, a third of them leave their SMs to decode attention.
INLINE int working_clusters(const int* reserve_sms) {
  return gridDim.x / 2 - (reserve_sms && *reserve_sms ? gridDim.x / 6 : 0);
}
