"""Our own prefill kernel in Triton. It runs on any GPU, and takes the models that the faster kernels cannot."""

from torch import Tensor

from vattn.workers.attention.backend import AttentionBackend, Scores, Spans


class TritonPrefill(AttentionBackend):
    slides = replays = adjusts_scores = reads_latents = True

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
        from vattn.workers.kernels.triton_ops.prefill_attention import prefill  # late, since it loads Triton

        tables = spans.cu_seqlens_q, spans.cu_seqlens_k, spans.seqused_k
        return prefill(q, keys, values, tables, spans.window, *(spans.scores or Scores()))
