// Deals the tiles of the experts' matmuls out to the thread blocks of a persistent kernel.
//
// A *pair* is a token with one of its experts. The pairs are sorted by expert, and the output has a row for each. An
// expert's pairs are cut into equal *blocks* of up to MAX_ROWS, and a tile is one block times some of the outputs.
//
// The launcher defines MAX_ROWS.

#include "hopper.cuh"

// The compiler then knows that the whole warp has this value. It keeps wgmma's descriptors in uniform registers only if
// it knows that of every branch on the way.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

struct WorkTile {
  int expert, first_pair, rows, first_output;
  bool is_only_block;
};

struct TileScheduler {
  const int2* ranges;  // for each expert: its first pair, and how many it has
  int* block_ends;     // in shared memory; for each expert: the blocks of all experts up to it
  int experts, width, tile_outputs;

  INLINE void count_blocks() const {
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x)
      block_ends[expert] = (__ldcg(ranges + expert).y + MAX_ROWS - 1) / MAX_ROWS;
    __syncthreads();
    for (int first = 0, before = 0; uniform(threadIdx.x) == 0 && first < experts; first += 32) {
      const int expert = first + threadIdx.x;
      int sum = expert < experts ? block_ends[expert] : 0;
      for (int offset = 1; offset < 32; offset *= 2) {
        const int earlier = __shfl_up_sync(~0u, sum, offset);
        if (threadIdx.x >= offset) sum += earlier;
      }
      block_ends[expert] = before + sum;
      before += __shfl_sync(~0u, sum, 31);
    }
    __syncthreads();
  }

  // Calls `work` for each tile of this thread block. All threads of a warp must call it together.
  template <typename Work>
  INLINE void for_each(Work work) const {
    // Only as many thread blocks work as need no more waves. Each then gets more of the memory's bandwidth.
    const int tiles_n = (width + tile_outputs - 1) / tile_outputs;
    const int tiles = uniform(block_ends[experts - 1]) * tiles_n, waves = (tiles + gridDim.x - 1) / gridDim.x;
    const int workers = uniform((tiles + waves - 1) / waves);
    for (int index = blockIdx.x < workers ? blockIdx.x : tiles; index < tiles; index += workers) {
      const int block = index / tiles_n;
      int expert = 0;
      for (int each = 0; each < experts; each += 32) expert += block_ends[each + threadIdx.x % 32] <= block;
      expert = __reduce_add_sync(~0u, expert);
      const int2 range = __ldcg(ranges + expert);
      const int blocks = (range.y + MAX_ROWS - 1) / MAX_ROWS, size = (range.y + 16 * blocks - 1) / (16 * blocks) * 16;
      const int first = (block - block_ends[expert] + blocks) * size;
      // The last of a block's tiles may be cheaper, so each wave turns their order to give every worker its share.
      const int nth = (index - block * tiles_n / workers * (workers - 1)) % tiles_n;
      // A tile that would reach past the last output is moved back to overlap its neighbour.
      work(WorkTile{expert, range.x + first, uniform(min(size, range.y - first)),
                    min(nth * tile_outputs, width - tile_outputs), blocks == 1});
    }
  }
};
