"""Inputs for the benchmarks of images, embeddings, LoRA and weight updates.

They are plain data and the same in every run. Nothing of vattn is imported here, so any engine can be given them.
"""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

QUESTION_TOKENS = REPLY_TOKENS = 64
WEIGHT_STD = 0.02  # about that of a trained model


class Turn(NamedTuple):
    token_ids: list[int]  # with the model's image token once for each image
    images: list[Image.Image]


class ImageChats:
    """Conversations for a model of Qwen's vision families. The first turn and every second one after it add an image.

    Send `prompts()`, generate REPLY_TOKENS for each, and pass those to `add_replies`. Do so `turns` times.
    """

    def __init__(
        self, model: str, chats: int = 16, turns: int = 4, size: tuple[int, int] = (1024, 768), seed: int = 0
    ) -> None:
        config, rng = json.loads(Path(model, "config.json").read_text()), random.Random(seed)
        markers = [config[f"{name}_token_id"] for name in ("vision_start", "image", "vision_end")]
        self._reserved = {*markers, config.get("video_token_id")}
        ids = sorted(set(range(config["text_config"]["vocab_size"])) - self._reserved)

        def turn(has_image: bool) -> Turn:
            question = rng.choices(ids, k=QUESTION_TOKENS)
            if not has_image:
                return Turn(question, [])
            return Turn(markers + question, [Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))])

        self.turns = turns
        self._so_far, *self._later = [[turn(number % 2 == 0) for _ in range(chats)] for number in range(turns)]
        self._stand_in = ids[0]

    def prompts(self) -> list[dict[str, Any]]:
        """Each conversation up to its latest question, in the form that vattn's and vLLM's `generate` take."""
        return [{"prompt_token_ids": ids, "multi_modal_data": {"image": images}} for ids, images in self._so_far]

    def add_replies(self, replies: list[list[int]]) -> None:
        """A random model may generate an image's token. It is replaced, since a prompt would need an image for it."""
        if not self._later:
            return
        replies = [[self._stand_in if token in self._reserved else token for token in reply] for reply in replies]
        self._so_far = [
            Turn(before.token_ids + reply + turn.token_ids, before.images + turn.images)
            for before, reply, turn in zip(self._so_far, replies, self._later.pop(0), strict=True)
        ]


def passages(vocab_size: int, count: int = 4096) -> list[list[int]]:
    """Texts to embed, as token ids. Their lengths are spread evenly from 32 to 511 tokens."""
    rng = random.Random(0)
    return [rng.choices(range(vocab_size), k=rng.randrange(32, 512)) for _ in range(count)]


def write_adapters(model: str, folder: Path, count: int = 8, rank: int = 16) -> list[Path]:
    """Write random adapters for all of a dense model's linear layers but its head, as PEFT saves them."""
    skeleton, generator = _without_weights(model), torch.Generator().manual_seed(0)
    head = skeleton.get_output_embeddings()
    linears = {name: m for name, m in skeleton.named_modules() if isinstance(m, torch.nn.Linear) and m is not head}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank, "bias": "none"}
    config["target_modules"] = sorted({name.rpartition(".")[2] for name in linears})
    paths = [folder / f"adapter-{number}" for number in range(count)]
    for path in paths:
        tensors = {
            f"base_model.model.{name}.lora_{matrix}.weight": _random_weight(shape, generator)
            for name, linear in linears.items()
            for matrix, shape in (("A", (rank, linear.in_features)), ("B", (linear.out_features, rank)))
        }
        path.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path / "adapter_model.safetensors", {"format": "pt"})
        (path / "adapter_config.json").write_text(json.dumps(config))
    return paths


def trainer_weights(model: str, device: str) -> dict[str, torch.Tensor]:
    """Random values for all of a model's weights, under the names of transformers' `named_parameters()`."""
    generator = torch.Generator(device).manual_seed(1)  # Dummy weights are drawn from the seed 0.
    weights = {name: _random_weight(like.shape, generator) for name, like in _without_weights(model).named_parameters()}
    return {name: tensor.add_(1) if "norm" in name else tensor for name, tensor in weights.items()}


def _without_weights(model: str) -> torch.nn.Module:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))


def _random_weight(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randn(shape, generator=generator, device=generator.device).mul_(WEIGHT_STD).bfloat16()
