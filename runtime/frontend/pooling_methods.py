"""Mixins that build `embed` and `score` on a class's `_pool`. The gRPC client uses them, so they import no torch."""

from typing import Any

from vattn.runtime.outputs import EmbeddingRequestOutput, ScoringRequestOutput
from vattn.runtime.pooling import PoolingParams, PoolingTask, embedding_task, scoring_task


class PoolingMixin:
    def _pool(self, task: PoolingTask, use_tqdm: bool) -> list[Any]:
        raise NotImplementedError

    def embed(
        self,
        prompts: Any,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """Return an embedding for each prompt, in order. If any prompt is refused, none runs."""
        return self._pool(embedding_task(prompts, pooling_params, truncate_prompt_tokens), use_tqdm)

    def score(
        self,
        queries: Any,
        documents: Any,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[ScoringRequestOutput]:
        """Return a score for each document, in order. Give one query for all of them, or one for each."""
        return self._pool(scoring_task(queries, documents, pooling_params, truncate_prompt_tokens), use_tqdm)


class AsyncPoolingMixin:
    async def _pool(self, task: PoolingTask) -> list[Any]:
        raise NotImplementedError

    async def embed(
        self, prompts: Any, *, pooling_params: PoolingParams | None = None, truncate_prompt_tokens: int | None = None
    ) -> list[EmbeddingRequestOutput]:
        return await self._pool(embedding_task(prompts, pooling_params, truncate_prompt_tokens))

    async def score(
        self,
        queries: Any,
        documents: Any,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[ScoringRequestOutput]:
        return await self._pool(scoring_task(queries, documents, pooling_params, truncate_prompt_tokens))
