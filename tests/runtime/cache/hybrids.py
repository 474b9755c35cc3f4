"""Hybrid models with a template that drops thoughts, and the prompts that should hit their snapshots."""

import torch

from tests.families import save_family
from tests.support import greedy, random_prompts, reference_logprobs
from tests.text_models import save_byte_level

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>\n\n{% endif %}"
)


def save_hybrid(folder, family):
    tokenizer = save_byte_level(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return save_family(folder, family, vocab_size=tokenizer.get_vocab_size())


def checked(model, results):
    """The cached tokens of each result, once its log-probabilities are seen to be transformers'."""
    for result in results:
        for output in result.outputs:
            wanted = reference_logprobs(model, result.prompt_token_ids + output.token_ids)
            for row, found in zip(wanted[len(result.prompt_token_ids) - 1 :], output.logprobs, strict=False):
                assert torch.allclose(
                    row[list(found)], torch.tensor([each.logprob for each in found.values()]), rtol=0, atol=1e-3
                )
    return [result.num_cached_tokens for result in results]


def check_every_kind_of_hit(llm, model):
    def ask(prompt, **more):
        return llm.generate(prompt, greedy(6, logprobs=3, **more))[0]

    system, one, two, three, more = random_prompts([70, 30, 20, 25, 9])
    first = ask(system + one)
    results = [
        first,
        ask(system + one + first.outputs[0].token_ids + more),
        ask(system + one),
        ask(system + one + more),
    ]
    assert checked(model, results) == [0, 105, 99, 99]  # the next turn, the same prompt, and an extended one
    assert checked(model, [ask(system + two), ask(system + three)]) == [0, 70]

    before = llm.stats().cached_tokens
    checked(model, [ask(more + system, n=3, temperature=1)])
    assert llm.stats().cached_tokens - before == 2 * 78

    chat = [{"role": "user", "content": "What is virtual memory?"}]
    (asked,) = llm.chat(chat, greedy(6, logprobs=3))
    chat += [{"role": "assistant", "content": "Addresses."}, {"role": "user", "content": "And pages?"}]
    assert checked(model, llm.chat(chat, greedy(6, logprobs=3))) == [len(asked.prompt_token_ids) - 3]  # no thought
