"""Our own prefill kernel, for Hopper and heads of 64 or 128."""

from torch import Tensor

from vattn.workers.attention.backend import AttentionBackend, Spans


class HopperPrefill(AttentionBackend):
    slides = replays = True
    fp8_head_dims = (128,)

    def __init__(self) -> None:
        from vattn.workers.kernels.hopper.prefill import COPY_TOKENS, prefill

        self.tile, self._kernel = COPY_TOKENS, prefill

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans, spare: Tensor | None = None) -> Tensor:
        """`spare` is from `SplitKvDecode.plan`."""
        tables = spans.cu_seqlens_q, spans.cu_seqlens_k, spans.seqused_k
        return self._kernel(q, keys, values, tables, spans.window, spare)
