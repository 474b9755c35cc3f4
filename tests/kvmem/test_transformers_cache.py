import copy

import pytest
import torch
from transformers import DynamicCache

from tests.kvmem.support import system_count
from tests.support import random_prompts, reference
from vattn.kvmem.transformers_cache import VirtualCache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older releases know no other name


def generate(model, cache, prompts, **settings):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    torch.manual_seed(0)
    settings = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None, "pad_token_id": 0} | settings
    return model.generate(ids, attention_mask=mask, past_key_values=cache, **settings).tolist()


@pytest.fixture
def model(tiny):
    return reference(tiny)


@pytest.mark.parametrize(
    ("prompts", "settings"),
    [
        (random_prompts([20]), {}),
        (random_prompts([20]), {"do_sample": True, "num_return_sequences": 3}),
        (random_prompts([3, 250, 17]), {}),
        (random_prompts([9, 30]), {"num_beams": 3}),
        ([random_prompts([100], vocab_size=8)[0] + list(range(256))], {"prompt_lookup_num_tokens": 4}),
    ],
    ids=["greedy", "sampled", "padded", "beams", "speculative"],
)
def test_generate_gives_what_a_dynamic_cache_does(tiny, device, prompts, settings):
    model = reference(tiny, torch.float32, device)
    cache = VirtualCache(model.config)
    assert generate(model, cache, prompts, **settings) == generate(model, DynamicCache(), prompts, **settings)
    assert cache.mapped_bytes


def test_it_grows_in_place_takes_nothing_in_advance_and_gives_all_back(model):
    used, cache = system_count("cpu"), VirtualCache(model.config, max_tokens=1_000_000)
    assert used() == 0
    states, addresses = torch.randn(4, 2, 1000, 16), set()
    for steps in range(1, 11):
        for layer in range(2):
            keys, _ = cache.update(states, -states, layer)
        addresses.add(keys.data_ptr())
        assert 0 <= used() - steps * 4 * states.nbytes < 2 << 20
    assert len(addresses) == 1
    assert torch.equal(keys, states.repeat(1, 1, 10, 1))
    del cache, keys, _
    assert used() == 0


def test_a_copy_of_a_prompts_cache_goes_on_by_itself(model):
    prompt, cache = random_prompts([30])[0], VirtualCache(model.config)
    model(torch.tensor([prompt]), past_key_values=cache)
    for ending in ([1, 2], [3]):
        prompts = [prompt + ending]
        assert generate(model, copy.deepcopy(cache), prompts) == generate(model, DynamicCache(), prompts)
    assert cache.get_seq_length() == 30


def test_rows_can_be_repeated_and_selected(model):
    states, cache = torch.randn(2, 2, 5, 16), VirtualCache(model.config)
    cache.update(states, -states, 0)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    keys, values = cache.update(states[[1, 0, 0]], -states[[1, 0, 0]], 0)
    assert torch.equal(keys, states[[1, 0, 0]].repeat(1, 1, 2, 1))
    assert torch.equal(values, -keys)


def test_another_batch_needs_a_reset_and_the_length_is_bounded(model):
    used, cache, prompts = system_count("cpu"), VirtualCache(model.config, max_tokens=40), random_prompts([20, 20])
    generate(model, cache, random_prompts([3]))
    with pytest.raises(ValueError, match="reset"):
        generate(model, cache, prompts)
    cache.reset()
    assert used() == 0
    assert generate(model, cache, prompts) == generate(model, DynamicCache(), prompts)
    with pytest.raises(ValueError, match="Raise its max_tokens"):
        generate(model, VirtualCache(model.config, max_tokens=25), prompts)
