"""Small random models that take images, and transformers as their reference."""

import base64
import copy
import functools
import io
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.families import FAMILIES, GEMMA4, GEMMA4_MOE, HYBRIDS, with_long_memory
from tests.support import TINY, perturb_vectors
from vattn import SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
SPECIAL = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *TILES]
SPECIAL += ["<start_of_image>", "<end_of_image>"]  # 296 and 297
IMAGE_TOKEN = 256  # The 256 bytes come first.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '[<image>]' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
NORMS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}
QWEN_PROCESSOR = NORMS | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
QWEN_TOWER |= {"num_position_embeddings": 36, "initializer_range": 0.2}
SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}


def _settings(model_type, text):
    """Those of the model's config, and those of its image processor."""
    if model_type in ("idefics3", "smolvlm"):
        config = {"text_config": text | {"model_type": "llama"}, "vision_config": SIGLIP, "pad_token_id": 0}
        return config, NORMS | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
    if model_type == "gemma3":
        tower = SIGLIP | {"image_size": 32, "vision_use_head": False}
        config = {"text_config": FAMILIES["gemma3_text"] | {k: v for k, v in text.items() if k != "num_hidden_layers"}}
        # With a tied head, a random Gemma only repeats its last token, whatever it has seen.
        config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = False
        config["initializer_range"] = text["initializer_range"]
        config |= {"vision_config": tower, "mm_tokens_per_image": 16, "boi_token_index": 296, "eoi_token_index": 297}
        return config | {"image_token_index": IMAGE_TOKEN}, NORMS | {"size": {"height": 32, "width": 32}}
    if model_type.startswith("gemma4"):
        tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        tower |= {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "position_embedding_size": 256}
        tower |= {"use_clipped_linears": True, "standardize": True, "initializer_range": 0.2}
        own = GEMMA4 | {"vocab_size_per_layer_input": 320}
        if (
            model_type == "gemma4_moe"
        ):  # A layer without a window comes first, since the last one's image rows are unused.
            own |= GEMMA4_MOE | {"num_hidden_layers": 3, "layer_types": GEMMA4["layer_types"][:3]}
        text = text | own | {k: v for k, v in text.items() if k not in TINY} | {"tie_word_embeddings": False}
        config = {"text_config": text, "vision_config": tower, "boi_token_id": 296, "eoi_token_id": 297}
        config |= {"tie_word_embeddings": False, "initializer_range": text["initializer_range"]}
        return config, {"patch_size": 2, "max_soft_tokens": 70}
    tower = QWEN_TOWER | {"out_hidden_size": text["hidden_size"]}
    if model_type.startswith("qwen3_vl"):
        if model_type == "qwen3_vl_moe":
            text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "mlp_only_layers": [1]}
            text |= {"tie_word_embeddings": False}
        text = {"num_hidden_layers": 3, "head_dim": 32} | {k: v for k, v in text.items() if k != "num_hidden_layers"}
        tower, rope = tower | {"deepstack_visual_indexes": [0, 1]}, {"mrope_section": [8, 5, 3]}
    else:
        text = TINY | FAMILIES[f"{model_type}_text"] | {k: v for k, v in text.items() if TINY.get(k) != v}
        text["tie_word_embeddings"] = False
        rope = {"mrope_section": [4, 2, 2], "partial_rotary_factor": 0.5}
    text["rope_parameters"] = rope | {"rope_type": "default", "rope_theta": 100.0}
    return {"text_config": text, "vision_config": tower}, QWEN_PROCESSOR


def save_model(folder, model_type, **changes):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

    torch.manual_seed(0)
    config, processor = copy.deepcopy(_settings(model_type, TINY | {"vocab_size": 320} | changes))
    config_type = "gemma4" if model_type == "gemma4_moe" else model_type
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(config_type, image_token_id=256, **config))
    for name, buffer in model.named_buffers():  # Gemma 4's tower stores these.
        if name.endswith(("put_min", "put_max", "std_bias", "std_scale")):
            buffer.fill_(-2 if name.endswith("min") else 0.5 if name.endswith("bias") else 2)
    perturb_vectors(model.parameters())
    if model_type == "gemma3":  # Its projection starts as zeros. Published checkpoints have the original names.
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.2)
    model.save_pretrained(folder, save_original_format=model_type == "gemma3")
    if model_type == "qwen3_vl_moe":  # It is published with each expert's matrices transposed.
        tensors = load_file(path := Path(folder, "model.safetensors"))
        tensors |= {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
        save_file(tensors, path, {"format": "pt"})
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    template = TEMPLATE.replace("<image>", "<start_of_image>") if model_type == "gemma3" else TEMPLATE
    names = {"image_token": "<image>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names).save_pretrained(folder)
    return with_long_memory(str(folder)) if f"{model_type}_text" in HYBRIDS else str(folder)


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def user(*parts):
    """A message of texts and Pillow images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


@functools.lru_cache(maxsize=2)
def _reference(folder):
    from transformers import AutoModelForImageTextToText, AutoTokenizer

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    return model, AutoTokenizer.from_pretrained(folder)


def reference_inputs(folder, messages):
    import transformers
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    model, tokenizer = _reference(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
    if not (images := [part["image"] for part in parts if part["type"] == "image"]):
        return dict(tokenizer(text, return_tensors="pt"))
    settings = json.loads(Path(folder, "preprocessor_config.json").read_text())
    if model.config.model_type == "gemma3":
        resizer = transformers.Gemma3ImageProcessorPil(**settings)
        processor = transformers.Gemma3Processor(resizer, tokenizer, image_seq_length=16)
        return dict(processor(text=text, images=[images], return_tensors="pt"))
    if model.config.model_type.startswith(("idefics3", "smolvlm")):
        side = model.config.vision_config.image_size // model.config.vision_config.patch_size
        resizer, tokens = Idefics3ImageProcessorPil(**settings), (side // model.config.scale_factor) ** 2
        processor = transformers.Idefics3Processor(resizer, tokenizer, image_seq_len=tokens)
        return dict(processor(text=text, images=[images], return_tensors="pt"))
    # The whole processors of these two need torchvision, for video.
    if model.config.model_type == "gemma4":
        inputs = dict(transformers.Gemma4ImageProcessorPil(**settings)(images, return_tensors="pt"))
        counts = inputs.pop("num_soft_tokens_per_image")
        text = text.replace("<image>", "<start_of_image><image><end_of_image>")
    else:
        inputs = dict(transformers.Qwen2VLImageProcessorPil(**settings)(images, return_tensors="pt"))
        counts = inputs["image_grid_thw"].prod(1) // 4
    first, *rest = text.split("<image>")
    text = first + "".join("<image>" * count + each for count, each in zip(counts, rest, strict=True))
    return inputs | dict(tokenizer(text, return_tensors="pt"))


@torch.inference_mode()
def reference_logprobs(folder, messages, result):
    """At each position of our output, for all tokens. It also checks the prompt's tokens."""
    model, inputs, output = _reference(folder)[0], reference_inputs(folder, messages), result.outputs[0].token_ids
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert model.config.image_token_id not in output[:-1], "transformers would take it for an image's; change the seed"
    inputs["input_ids"] = torch.tensor([result.prompt_token_ids + output[:-1]])
    inputs.pop("attention_mask", None)
    if "image_grid_thw" in inputs or "image_position_ids" in inputs:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).int()
    if model.config.model_type == "gemma3":
        inputs["token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).int()
    if hasattr(model.model, "rope_deltas"):
        model.model.rope_deltas = None  # It is left over from the call before.
    return model(**inputs, use_cache=False).logits[0, -len(output) :].log_softmax(-1)


def logprob_errors(folder, messages, result):
    output, expected = result.outputs[0], reference_logprobs(folder, messages, result)
    ours = torch.tensor([each[token].logprob for token, each in zip(output.token_ids, output.logprobs, strict=True)])
    return (ours - expected[range(len(ours)), output.token_ids]).abs(), expected.argmax(-1).tolist()


def assert_matches(folder, chats, results):
    for messages, result in zip(chats, results, strict=True):
        errors, greedy = logprob_errors(folder, messages, result)
        assert result.outputs[0].token_ids == greedy
        assert errors.max() < 1e-3


A, B, C = picture(60, 35, 1), picture(60, 35, 2), picture(9, 70, 3)
CHATS = [
    [user(A, "What is this?")],
    [user("Compare ", B, " with ", C, A, ", please. " * 4)],
    [user("There is no image here.")],
    [user(picture(1, 1), picture(3, 1, 4))],
]
