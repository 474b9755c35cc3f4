"""Has each format's own library calibrate, quantise and save a small random model, and compares vattn with it on a CPU.

Usage: python -m tests.workers.layers.four_bit_samples.whole_models [LIBRARY...]. The suite does not run it, since it
needs the libraries. It last ran with llmcompressor 0.15.0, nvidia-modelopt 0.49.0, autoawq 0.2.9 and GPTQModel 7.7.0.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.families import save_family
from tests.support import greedy, random_prompts
from vattn import LLM
from vattn.workers.kernels.packed import reference
from vattn.workers.layers.quant.four_bit import method

SHAPE = {"hidden_size": 256, "intermediate_size": 384, "initializer_range": 0.05}
EXPERTS = {"moe_intermediate_size": 128, "mlp_only_layers": [], "num_hidden_layers": 2}
CALIBRATION, (PROMPT,) = random_prompts([128] * 8), random_prompts([90], seed=1)
VOCABULARY = models.WordLevel({f"t{n}": n for n in range(256)}, "t0")
TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(VOCABULARY), pad_token="t0", eos_token="t2")


# Each of these saves a checkpoint in `out`, and returns a model with the weights that the library says it has.
def llmcompressor(source, out, scheme):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    kind = GPTQModifier if scheme == "W4A16" else QuantizationModifier
    recipe = kind(targets="Linear", scheme=scheme, ignore=["lm_head", "re:.*mlp.gate$"])
    data = Dataset.from_dict({"input_ids": CALIBRATION, "attention_mask": [[1] * 128] * 8})
    model = AutoModelForCausalLM.from_pretrained(source)
    oneshot(model=model, processor=TOKENIZER, recipe=recipe, dataset=data, num_calibration_samples=8)
    logits = model(torch.tensor([PROMPT]))  # saving packs the model in place
    model.save_pretrained(out, save_compressed=True)
    return lambda _: logits


def modelopt(source, out, scheme):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(source)
    quantization.quantize(model, getattr(quantization, f"{scheme}_DEFAULT_CFG"), lambda m: m(torch.tensor(CALIBRATION)))
    export_hf_checkpoint(model, export_dir=out)
    stored = load_file(f"{out}/model.safetensors")
    wide = {name: tensor.clone() for name, tensor in stored.items() if "_scale" not in name}
    for name, tensor in wide.items():
        if tensor.dtype == torch.uint8:
            scales = {"scale": stored[f"{name}_scale"], "double_scale": stored[f"{name}_scale_2"]}
            packed = NVFP4QTensor(torch.Size([len(tensor), 2 * tensor.shape[1]]), torch.float32, tensor)
            wide[name] = packed.dequantize(block_sizes={-1: 16}, **scales)
        elif tensor.dtype == torch.float8_e4m3fn:
            wide[name] = FP8QTensor(tensor.shape, torch.float32, tensor).dequantize(scale=stored[f"{name}_scale"])
    Path(source, "model.safetensors").unlink()  # the first model still maps it
    save_file(wide, f"{source}/model.safetensors", {"format": "pt"})
    return AutoModelForCausalLM.from_pretrained(source)


def autoawq(source, out, scheme):
    from awq import AutoAWQForCausalLM
    from awq.modules.linear import gemm

    gemm.TRITON_AVAILABLE = False  # it would launch Triton's kernels even on a CPU
    model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu", torch_dtype=torch.float16)
    settings = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": scheme}
    model.quantize(TOKENIZER, settings, calib_data=CALIBRATION, max_calib_seq_len=128)
    model.save_quantized(out)
    return model.model


def gptqmodel(source, out, scheme):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # its default is too few to start with on two cores
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    order = {"desc_act": True, "act_group_aware": False}
    model = GPTQModel.load(source, QuantizeConfig(bits=4, group_size=64, sym=scheme == "sym", device="cpu", **order))
    model.quantize([{"input_ids": [tokens], "attention_mask": [[1] * 128]} for tokens in CALIBRATION])
    model.save(out)
    return GPTQModel.load(out, device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model


CASES = [  # the last is the largest difference of a log-probability; two of the libraries compute only in float16
    (llmcompressor, "llama", "W4A16", 1e-4),
    (llmcompressor, "qwen3_moe", "W4A16_ASYM", 1e-4),
    (llmcompressor, "qwen3_moe", "NVFP4A16", 1e-4),
    (llmcompressor, "llama", "MXFP4A16", 1e-4),
    (modelopt, "qwen3_moe", "NVFP4", 1e-4),
    (modelopt, "llama", "FP8", 1e-4),
    (autoawq, "qwen2", "GEMM", 1e-2),
    (gptqmodel, "llama", "asym", 1e-2),
    (gptqmodel, "qwen2", "sym", 1e-2),
]


def difference(folder, want):
    with LLM(folder, device="cpu", page_size=4096, skip_tokenizer_init=True) as llm:
        (result,) = llm.generate([PROMPT], greedy(1, prompt_logprobs=0), use_tqdm=False)
    ours = [entry[token].logprob for token, entry in zip(PROMPT[1:], result.prompt_logprobs[1:], strict=True)]
    return float((torch.tensor(ours) - want[range(len(ours)), PROMPT[1:]]).abs().max())


def check(library, family, scheme, limit):
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as out, torch.no_grad():
        TOKENIZER.save_pretrained(save_family(source, family, **SHAPE, **EXPERTS if "moe" in family else {}))
        with contextlib.chdir(source):  # GPTQModel leaves logs
            want = library(source, out, scheme)(torch.tensor([PROMPT])).logits[0].float().log_softmax(-1)
        widened = difference(out, want)
        with mock.patch.object(method, "packed_kernels", return_value=reference):
            packed = difference(out, want)
    print(f"\nChecked {library.__name__}, {family}, {scheme}: {widened:.1e} widened, {packed:.1e} packed", flush=True)
    return max(widened, packed) < limit


if __name__ == "__main__":
    results = [check(*case) for case in CASES if case[0].__name__ in sys.argv[1:] or not sys.argv[1:]]
    sys.exit(not (results and all(results)))
