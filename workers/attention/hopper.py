"""Our own prefill kernel, csrc/prefill.cu, for Hopper and heads of 64, 128 or 256."""

from torch import Tensor

from vattn.workers.attention.backend import AttentionBackend, Scores, Spans
from vattn.workers.kernels.hopper.prefill import COPY_TOKENS, prefill


class HopperPrefill(AttentionBackend):
    tile = COPY_TOKENS
    slides = replays = adjusts_scores = True
    fp8_head_dims = (128,)

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans, reserve_sms: Tensor | None = None
    ) -> Tensor:
        """`reserve_sms` is from `DecodeInputs`, if decode attention is launched next and runs beside this."""
        tables = spans.cu_seqlens_q, spans.cu_seqlens_k, spans.seqused_k
        return prefill(q, keys, values, tables, spans.window, *(spans.scores or Scores()), reserve_sms)
