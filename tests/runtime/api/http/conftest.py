import pytest

from tests.runtime.api.http.serving import in_thread, save_wordy_llama
from tests.support import SMOLLM2
from vattn import LLM


@pytest.fixture(scope="session")
def wordy_model(tmp_path_factory):
    return save_wordy_llama(tmp_path_factory.mktemp("wordy"))


@pytest.fixture(scope="module")
def llm(wordy_model):
    with LLM(wordy_model, tokenizer=SMOLLM2, device="cpu", kv_cache_memory="256MiB") as llm:
        yield llm


@pytest.fixture(scope="module")
def site(llm):
    with in_thread(llm) as site:
        yield site
