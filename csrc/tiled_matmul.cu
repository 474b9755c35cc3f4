// x @ weights.T on Hopper, for 128 rows or more. workers/kernels/hopper/wide.py launches it. The result has two halves,
// each `width` wide, and is written in one of two ways:
// - Gated: silu(first half) * second half.
// - In parts: where it has too few tiles for the GPU, each part is the product of one slice of the inputs.
//
// A block makes tiles of 128 rows by COLUMNS of each half: one thread loads, and two warpgroups multiply 64 rows each.
// Blocks go in pairs that need one operand in common; each loads half of it for both, or L2 could not keep up.
// A tile that would reach past an edge moves back over its neighbour, since copies from beyond a tensor are slow.
//
// Defined by the launcher: COLUMNS, STAGES, and MULTIPLY(a, b, accumulate), a wgmma into `sum`.

#include "hopper.cuh"

constexpr int STEP = 128;  // bytes of each row in a stage
constexpr int BAND = 16;   // tiles of rows that stay in L2 while the weights pass
constexpr int X_BYTES = 128 * STEP, STAGE_BYTES = X_BYTES + 2 * COLUMNS * STEP;

struct Job {
  int row, column, part, first_step, end_step;
};

// The jobs of each pair of blocks, in turn.
struct Jobs {
  int rows, width, steps, parts, down, across;
  bool same_weights;  // or else the pair has the same rows

  INLINE Jobs(int rows, int width, int steps, int parts) : rows(rows), width(width), steps(steps), parts(parts) {
    down = (rows + 127) / 128, across = (width + COLUMNS - 1) / COLUMNS;
    same_weights = down % 2 == 0;
    if (same_weights) down /= 2;
    else across = (across + 1) / 2;
  }

  INLINE int size() const { return down * across * parts; }

  // This block's half of it.
  INLINE Job operator[](int index) const {
    const int band = same_weights ? BAND / 2 : BAND, rank = blockIdx.x % 2, tile = index / parts, part = index % parts;
    const int top = tile / (band * across) * band, height = min(band, down - top), rest = tile - top * across;
    int row = top + rest % height, column = rest / height;
    if (same_weights) row = 2 * row + rank;
    else column = 2 * column + rank;
    return {min(row * 128, rows - 128), min(column * COLUMNS, width - COLUMNS), part, part * steps / parts,
            (part + 1) * steps / parts};
  }
};

// One operand's two halves, which begin at the rows `first` and `first + apart`.
INLINE void load(const TensorMap& map, int step, int first, int apart, u32 to, int half_bytes, u32 barrier, bool common,
                 u64 policy) {
  const int mine = blockIdx.x % 2;
  if (common) return copy_to_pair(to + mine * half_bytes, map, step * STEP, first + mine * apart, barrier, policy);
  for (int half = 0; half < 2; ++half)
    copy(to + half * half_bytes, map, step * STEP, first + half * apart, barrier, policy);
}

INLINE void feed(const TensorMap& x, const TensorMap& weights, const Jobs& jobs, u32 stages, Ring<STAGES> ring) {
  const u64 usual = read_again(), policy = jobs.down == 1 ? read_once() : usual;
  const auto load_weights = [&](int column, int step, u32 n) {
    ring.await_empty(n);
    ring.expect(n, STAGE_BYTES);
    const u32 to = stages + n % STAGES * STAGE_BYTES + X_BYTES;
    load(weights, step, column, jobs.width, to, COLUMNS * STEP, ring.full(n), jobs.same_weights, policy);
  };

  // The weights depend on no earlier kernel, so they can be on their way while that one ends.
  const Job opening = jobs[blockIdx.x / 2];
  const int early = min(STAGES, opening.end_step - opening.first_step);
  for (int n = 0; n < early; ++n) load_weights(opening.column, opening.first_step + n, n);
  prefetch(x);
  wait_for_earlier();

  u32 n = 0;
  for (int index = blockIdx.x / 2; index < jobs.size(); index += gridDim.x / 2) {
    const Job job = jobs[index];
    for (int step = job.first_step; step < job.end_step; ++step, ++n) {
      if (n >= early) load_weights(job.column, step, n);
      load(x, step, job.row, 64, stages + n % STAGES * STAGE_BYTES, X_BYTES / 2, ring.full(n), !jobs.same_weights,
           usual);
    }
  }
}

// A thread's share of a finished tile: two columns in every eight, for two rows that are 8 apart. It is written in
// strips, each of which is 16 columns of the upper or of the lower row. It has 16 bits before the activation, as after
// cuBLAS, since the registers hold no more.
struct Result {
  static constexpr int STRIPS = COLUMNS / 8;

  uint2 halves[STRIPS][2];
  unsigned short* corner;

  INLINE void take(const float (&sum)[COLUMNS]) {
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; ++i) {
      const int at = i / 2 * 8 + i % 2 * 2;
      halves[i % STRIPS][i / STRIPS] = {narrow(sum[at], sum[at + 1]), narrow(sum[at + 4], sum[at + 5])};
    }
  }

  INLINE void write(int strip, int column, int stride, uint2 values) const {
    write_strip(corner + column + strip % 2 * 8 * stride + strip / 2 * 16, values.x, values.y);
  }

  INLINE void write_gated(int strip, int width) const {
    const auto two = [](u32 gates, u32 ups) {
      return narrow(gated(widen(gates).x, widen(ups).x), gated(widen(gates).y, widen(ups).y));
    };
    const uint2 gates = halves[strip][0], ups = halves[strip][1];
    write(strip, 0, width, {two(gates.x, ups.x), two(gates.y, ups.y)});
  }

  INLINE void write_halves(int strip, int width) const {
    write(strip, 0, 2 * width, halves[strip][0]), write(strip, width, 2 * width, halves[strip][1]);
  }
};

// FP8 operands have a scale for each row.
struct Scales {
  const float *x, *weights;

  INLINE void apply(float (&sum)[COLUMNS], int row, int column, int width) const {
    row += threadIdx.x % 32 / 4, column += threadIdx.x % 4 * 2;
    const float upper = __ldcg(x + row), lower = __ldcg(x + row + 8);
#pragma unroll
    for (int i = 0; i < COLUMNS; i += 4) {
      const float2 two =
          __ldg(reinterpret_cast<const float2*>(weights + column + 2 * i % COLUMNS + 2 * i / COLUMNS * width));
      sum[i] *= upper * two.x, sum[i + 1] *= upper * two.y, sum[i + 2] *= lower * two.x, sum[i + 3] *= lower * two.y;
    }
  }
};

// The tensor cores would stand idle through a tile's activation and its writes. So a gated tile waits in registers, and
// each of the next tile's first steps writes a strip of it.
INLINE void consume(const Jobs& jobs, Scales scales, bool gate, unsigned short* out, u32 stages, Ring<STAGES> ring) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  wait_for_earlier();
  Result result;
  u32 n = 0;
  for (int index = blockIdx.x / 2, waiting = 0; index < jobs.size(); index += gridDim.x / 2) {
    const Job job = jobs[index];
    float sum[COLUMNS];
    const auto advance = [&](int step) {
      const u32 stage = stages + n % STAGES * STAGE_BYTES;
      const u64 a = operand(stage + warp / 4 * (X_BYTES / 2)), b = operand(stage + X_BYTES);
      ring.await_full(n);
      begin_wgmmas();
#pragma unroll
      for (int i = 0; i < STEP / 32; ++i) MULTIPLY(a + 2 * i, b + 2 * i, int(i > 0 || step > 0));
      commit_wgmmas();
      await_wgmmas<1>();
      if (step > 0 && lane < 2) ring.release(n - 1, lane);
      ++n;
    };
    if (waiting) {
#pragma unroll
      for (int step = 0; step < Result::STRIPS; ++step) {
        if (step < jobs.steps) advance(step);
        result.write_gated(step, jobs.width);
      }
    }
    for (int step = waiting; step < job.end_step - job.first_step; ++step) advance(step);
    await_wgmmas<0>(sum);
    if (lane < 2) ring.release(n - 1, lane);
    if (FP8) scales.apply(sum, job.row + 16 * warp, job.column, jobs.width);
    const long long row = job.part * jobs.rows + job.row + 16 * warp + lane / 4;
    result.take(sum), result.corner = out + row * (gate ? 1 : 2) * jobs.width + job.column;
    if (gate) {
      waiting = Result::STRIPS;
    } else {
#pragma unroll
      for (int strip = 0; strip < Result::STRIPS; ++strip) result.write_halves(strip, jobs.width);
    }
  }
  if (gate) {
#pragma unroll
    for (int strip = 0; strip < Result::STRIPS; ++strip) result.write_gated(strip, jobs.width);
  }
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
    tiled_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights, unsigned short* out,
                const float* x_scales, const float* weight_scales, int rows, int width, int steps, int parts,
                int gate) {
  let_next_start();
  const u32 stages = shared_memory();
  const Ring<STAGES> ring{stages + STAGES * STAGE_BYTES};
  const Jobs jobs(rows, width, steps, parts);
  if (threadIdx.x == 0) ring.open(16);
  if (threadIdx.x == 256) prefetch(weights);
  sync_pair();
  if (threadIdx.x >= 256) {
    give_registers();
    if (threadIdx.x == 256) feed(x, weights, jobs, stages, ring);
    __syncwarp();
    sync_pair();
  } else {
    take_registers();
    consume(jobs, {x_scales, weight_scales}, gate, out, stages, ring);
    __syncwarp();
    sync_pair();  // the other block may yet release a stage of this one
  }
}
