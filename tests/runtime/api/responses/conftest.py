import pytest

from tests.runtime.api.http.serving import in_thread, save_wordy_llama
from tests.runtime.api.responses.support import Script
from tests.support import SMOLLM2
from vattn import LLM

# It has reasoning and no tools, so the prompt asks for the hermes format.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def reasoning_llm(tmp_path_factory):
    model = save_wordy_llama(tmp_path_factory.mktemp("wordy"))
    with LLM(model, tokenizer=SMOLLM2, chat_template=TEMPLATE, device="cpu", kv_cache_memory="64MiB") as llm:
        yield llm


@pytest.fixture(scope="module")
def site(reasoning_llm):
    with in_thread(reasoning_llm) as site:
        yield site


@pytest.fixture
def script(reasoning_llm, monkeypatch):
    script = Script(reasoning_llm._frontend.tokenizer)
    monkeypatch.setattr(reasoning_llm._frontend, "submit", script.submit)
    return script
