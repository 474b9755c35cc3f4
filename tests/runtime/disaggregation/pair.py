"""A decode engine and a prefill engine in one process. The cache goes over real sockets, and only Ray is left out."""

import contextlib

from vattn import LLM
from vattn.runtime.config import EngineConfig
from vattn.runtime.disaggregation.decode import DecodeEngine, RemotePrefill
from vattn.runtime.disaggregation.prefill import PrefillEngine
from vattn.runtime.frontend.processor import Frontend

MIN_TOKENS = 40
SMALL = {"device": "cpu", "dtype": "float32", "max_model_len": 512, "max_num_seqs": 8, "max_num_batched_tokens": 32}
SMALL |= {"kv_cache_memory": "64MiB"}


class RoleLLM(LLM):
    def __init__(self, model, settings, start):
        self._frontend = Frontend(EngineConfig.of(model, **settings), lambda config, each: start(config, *each))
        self.engine = self._frontend.engine


class Pair(contextlib.ExitStack):
    """It is also the decode engine's `Prefillers`. A test may replace `submit`, to make jobs fail."""

    def __init__(self, model, timeout=600, prefill_settings=None, **settings):
        super().__init__()
        self.is_available, self.jobs = True, []
        settings, remote = SMALL | settings, RemotePrefill(self, MIN_TOKENS, timeout, "127.0.0.1")
        self.prefill = self.enter_context(RoleLLM(model, settings | (prefill_settings or {}), PrefillEngine))
        self.decode = self.enter_context(RoleLLM(model, settings, lambda *given: DecodeEngine(*given, remote)))

    def submit(self, job):
        self.jobs.append(job)
        adapters = self.prefill._frontend.adapters
        return self.prefill.engine.run(job, job.adapter_name and adapters.get(adapters.named[job.adapter_name]))

    @property
    def outcome(self):
        """The decode engine's transfers, the tokens that it received, and its fallbacks."""
        stats = self.decode.stats()
        return stats.transfers, stats.transferred_tokens, stats.transfer_fallbacks

    @property
    def computed_by_decode(self):
        return self.decode.stats().step_tokens.total
