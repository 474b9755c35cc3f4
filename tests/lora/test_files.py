"""An adapter is applied whole or refused with the cause."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.lora.support import ENGINE, SCORED, assert_are_from, save_adapter
from tests.support import reference
from vattn import LLM, InvalidRequestError

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, **ENGINE, max_lora_rank=8, max_cpu_loras=1) as llm:
        yield llm


def refusal(llm, request):
    with pytest.raises(InvalidRequestError, match="The adapter 'adapter' cannot be used") as raised:
        llm.generate([1, 2, 3], SCORED, lora_request=request)
    return str(raised.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora: True, which vattn cannot apply"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias: 'all'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"a_variant_of_next_year": {"on": True}}, "a_variant_of_next_year"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern is not valid"),
        ({"rank": 9}, "Its rank is 9, and --max-lora-rank is 8"),
        ({"targets": ("lm_head",)}, "lm_head, which"),
        ({"targets": ("nothing",)}, "changes no layer"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(llm, tiny, tmp_path, options, cause):
    assert cause in refusal(llm, save_adapter(tmp_path / "adapter", reference(tiny), **options)[0])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{Q}.lora_magnitude_vector": torch.ones(128)}, "lora_magnitude_vector"),
        ({f"{Q}.lora_B.weight": None}, "both lora_A and lora_B"),
        ({f"{Q}.lora_B.weight": torch.ones(64, 4)}, "trained for another model"),
        ({f"{Q}.lora_B.weight": torch.full((128, 4), torch.nan)}, "not finite"),
        ({f"{Q.replace('.0.', '.7.')}.lora_{each}.weight": torch.ones(4, 4) for each in "AB"}, "does not have"),
    ],
)
def test_wrong_tensors_are_refused(llm, tiny, tmp_path, changes, cause):
    request, _ = save_adapter(tmp_path / "adapter", reference(tiny))
    tensors = load_file(path := tmp_path / "adapter/adapter_model.safetensors") | changes
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, path)
    assert cause in refusal(llm, request)


def test_broken_files_are_refused_and_a_config_from_windows_is_read(llm, tiny, tmp_path):
    request, merged = save_adapter(folder := tmp_path / "adapter", reference(tiny))
    tensors, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    whole, settings = tensors.read_bytes(), json.loads(config.read_text())
    tensors.write_bytes(whole[:-9])
    assert "is it saved whole?" in refusal(llm, request)
    tensors.rename(folder / "adapter_model.bin")
    assert "pickled .bin files are never loaded" in refusal(llm, request)
    tensors.write_bytes(whole)
    config.unlink()
    assert "adapter_config.json" in refusal(llm, request)
    config.write_text(json.dumps(settings, indent=2), encoding="utf-16", newline="\r\n")
    assert_are_from([merged], llm.generate([1, 2, 3], SCORED, lora_request=request))
