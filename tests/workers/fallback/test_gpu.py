"""The Transformers fallback on a GPU, with our layers inside the model's own code and with CUDA graphs."""

import pytest

from tests.families import save_family
from tests.support import random_prompts
from tests.workers.execution.spy import spy_on_graphs
from tests.workers.fallback.support import our_layers
from tests.workers.layers.test_fp8_gpu import ON_GPU, SHAPE, SMALL, answers, errors
from vattn import LLM
from vattn.workers.fallback.model import TransformersModel

pytestmark = pytest.mark.gpu
# Every token takes all the experts, or rounding alone would send some to others.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "intermediate_size": 128, "eos_token_id": 2}


@pytest.mark.parametrize("quantization", [None, "fp8"])
@pytest.mark.parametrize(("family", "changes", "layer"), [("granite", {}, "Embedding"), ("olmoe", EXPERTS, "Experts")])
def test_graphs_are_about_as_close_to_float32_as_a_cpu_is(tmp_path, family, changes, layer, quantization, monkeypatch):
    folder = save_family(tmp_path, family, **SHAPE | {"num_attention_heads": 4} | changes)
    prompts, layers, finish_loading = random_prompts([300, 5, 77]), [], TransformersModel.finish_loading
    with LLM(folder, quantization=quantization, device="cpu", dtype="bfloat16", **SMALL) as llm:
        allowed = errors(folder, answers(llm, prompts))

    def note_layers(model, *more):
        layers.append(our_layers(model))
        return finish_loading(model, *more)

    monkeypatch.setattr(TransformersModel, "finish_loading", note_layers)
    with LLM(folder, quantization=quantization, **ON_GPU) as llm:
        graph_runs = spy_on_graphs(monkeypatch)  # only now, since the warm-up runs graphs too
        ours = errors(folder, answers(llm, prompts))
    print(f"errors {ours.tolist()}, a CPU's {allowed.tolist()}")
    assert {layer, "ColumnLinear", "Norm", "Head"} <= layers[0].keys()
    assert (ours <= 1.5 * allowed).all()
    assert len(graph_runs) > 30
