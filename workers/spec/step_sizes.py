"""The step sizes that the scheduler prefers. The workers capture CUDA graphs for the same sizes."""

MATMUL_TILE_ROWS = 128  # a matmul takes as long for fewer rows as for the next multiple of this
EFFICIENT_STEP_TOKENS = 512  # from this size on, a token costs about what it does in the largest step
MAX_STEP_TOKENS_WHILE_STREAMING = 1536
MAX_DRAFTED_ROWS = 512  # the most tokens, drafts included, of the requests that have drafts in one step
