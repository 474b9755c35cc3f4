"""Our own prefill kernels for Hopper: csrc/prefill.cu for heads of 64, 128 or 256, and csrc/wide_prefill.cu for 512."""

from torch import Tensor

from vattn.workers.attention.backend import AttentionBackend, Scores, Spans
from vattn.workers.kernels.hopper import wide_attention
from vattn.workers.kernels.hopper.prefill import COPY_TOKENS, prefill


class HopperPrefill(AttentionBackend):
    tile = COPY_TOKENS
    slides = replays = adjusts_scores = reads_latents = True
    fp8_head_dims = (128,)

    @staticmethod
    def supports(head_dim: int, rope_dim: int, adjusts_scores: bool) -> bool:
        """Only the kernel for heads of 512 reads latents, and only the other adjusts scores."""
        is_narrow = head_dim in (64, 128, 256) and not rope_dim
        return is_narrow or wide_attention.supports(head_dim, rope_dim, adjusts_scores)

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans, reserve_sms: Tensor | None = None
    ) -> Tensor:
        """`reserve_sms` is from `DecodeInputs`, if decode attention is launched next and runs beside this."""
        tables = spans.cu_seqlens_q, spans.cu_seqlens_k, spans.seqused_k
        if values.shape[3] == wide_attention.DIM:
            return wide_attention.wide_prefill(q, keys, values, tables, spans.window, reserve_sms)
        return prefill(q, keys, values, tables, spans.window, *(spans.scores or Scores()), reserve_sms)
