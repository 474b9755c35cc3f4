"""Trains SmolLM2 with TRL's GRPO to keep its answers short, on rollouts from vattn. It needs `pip install trl`.

At each step it prints how far vattn's log-probabilities are from the trainer's, and from those of the first weights.
"""

import sys
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from vattn import LLM, SamplingParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["a page table", "a cache", "a compiler", "a thread", "a socket", "a file system", "a hash", "a stack"]


def rollouts(prompts, trainer):
    llm.wake_up(tags=["weights"])
    llm.update_weights(trainer.model.named_parameters())
    llm.wake_up()
    params = SamplingParams(
        temperature=trainer.args.temperature, max_tokens=trainer.args.max_completion_length, logprobs=0
    )
    results = llm.chat(prompts, params, use_tqdm=False)  # TRL has repeated each prompt for its group.
    llm.sleep(level=2)  # The trainer gets all of the GPU's memory.
    outputs = [result.outputs[0] for result in results]
    batch = {
        "prompt_ids": [result.prompt_token_ids for result in results],
        "completion_ids": [output.token_ids for output in outputs],
        "logprobs": [
            [row[token].logprob for token, row in zip(each.token_ids, each.logprobs, strict=True)] for each in outputs
        ],
    }
    now, first = (largest_difference(model, **batch) for model in (trainer.model, first_weights))
    print(f"step {trainer.state.global_step}: {now:.5f} from the trainer, {first:.5f} from the first weights")
    return batch


@torch.no_grad()
def largest_difference(model, prompt_ids, completion_ids, logprobs):
    differences = []
    for prompt, completion, ours in zip(prompt_ids, completion_ids, logprobs, strict=True):
        logits = model(torch.tensor([prompt + completion], device=model.device)).logits[0, len(prompt) - 1 : -1]
        theirs = logits.float().log_softmax(-1)[range(len(completion)), completion]
        differences.append((theirs.cpu() - torch.tensor(ours)).abs().max().item())
    return max(differences)


def brevity(completion_ids, **_):
    return [-float(len(ids)) for ids in completion_ids]


def variety(completion_ids, **_):
    return [float(len(set(ids))) / len(ids) for ids in completion_ids]


with (
    LLM(MODEL, max_model_len=256, seed=0, logprobs_mode="processed_logprobs") as llm,
    tempfile.TemporaryDirectory() as folder,
):
    questions = [{"prompt": [{"role": "user", "content": f"In a few words, what is {topic}?"}]} for topic in TOPICS]
    settings = GRPOConfig(
        folder,
        max_steps=4,
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=24,
        learning_rate=2e-5,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(MODEL, [brevity, variety], settings, Dataset.from_list(questions), rollout_func=rollouts)
    first_weights = AutoModelForCausalLM.from_pretrained(MODEL, dtype=trainer.model.dtype).to(trainer.model.device)
    trainer.train()
