import grpc
import pytest

from tests.runtime.api.grpc.serving import serve
from tests.runtime.api.http.serving import save_wordy_llama
from tests.support import SMOLLM2
from vattn import LLM, Client

TEMPLATE = "{% for m in messages %}{{ m | tojson }}\n{% endfor %}{{ mood }}{{ '>' if add_generation_prompt }}"


@pytest.fixture(scope="session")
def wordy(tmp_path_factory):
    return save_wordy_llama(tmp_path_factory.mktemp("wordy"))


@pytest.fixture(scope="module")
def llm(wordy):
    with LLM(wordy, tokenizer=SMOLLM2, chat_template=TEMPLATE, device="cpu", kv_cache_memory="256MiB") as llm:
        yield llm


@pytest.fixture(scope="module")
def served(llm):
    with serve(llm) as served:
        yield served


@pytest.fixture
def client(served):
    with Client(served.address) as client:
        yield client


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(served.address) as channel:
        yield channel
