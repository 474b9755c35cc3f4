"""MTP and EAGLE-3 heads in plain torch, from their published definitions, and checkpoints of them.

A head is a dict of tensors under their stored names. Its functions take [batch, tokens, ...], and can be trained.
"""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

ROPE_THETA = 5000.0  # of the EAGLE-3 heads, and unlike their targets'


def rms(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def attend(q, k, v, theta, rotated):
    """Causal attention with RoPE on the first `rotated` dimensions. Each is [batch, tokens, heads, head_dim]."""
    angles = torch.arange(q.shape[1])[:, None, None] * theta ** (-torch.arange(0, rotated, 2) / rotated)

    def rotate(x):
        turned = torch.complex(*x[..., :rotated].chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag, x[..., rotated:]], -1)

    q, k, v = (each.transpose(1, 2) for each in (rotate(q), rotate(k), v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


def mlp(w, name, x):
    gate, up, down = (w[f"{name}.{each}_proj.weight"] for each in ("gate", "up", "down"))
    return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T


def experts(w, name, x, config):
    shares, chosen = (x @ w[f"{name}.gate.weight"].T).softmax(-1).topk(config.num_experts_per_tok)
    shares = shares / shares.sum(-1, keepdim=True)
    out = torch.sigmoid(x @ w[f"{name}.shared_expert_gate.weight"].T) * mlp(w, f"{name}.shared_expert", x)
    for n in range(config.num_experts):
        out = out + (shares * (chosen == n)).sum(-1, keepdim=True) * mlp(w, f"{name}.experts.{n}", x)
    return out


def random_like(shapes):
    return {name: torch.randn(shape) * (0.2 if len(shape) == 1 else shape[1] ** -0.5) for name, shape in shapes.items()}


class Mtp:
    """Qwen's: DeepSeek-V3's module, with the embedding first, and Qwen3-Next's gated attention and norms."""

    def __init__(self, target, folder):
        self.target, self.config, self.folder = target, target.config, folder
        stored = load_file(f"{folder}/model.safetensors")
        width, full = self.config.hidden_size, f"layers.{self.config.layer_types.index('full_attention')}."
        last = f"layers.{self.config.num_hidden_layers - 1}."
        shapes = {
            "mtp.layers.0." + name.partition(layer)[2]: tensor.shape
            for name, tensor in stored.items()
            for layer in [last if ".mlp." in name else full]
            if layer in name
        }
        shapes |= {f"mtp.{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        self.weights = random_like(shapes | {"mtp.fc.weight": (width, 2 * width)})

    def save(self):
        path = f"{self.folder}/model.safetensors"
        save_file(load_file(path) | {name: each.detach() for name, each in self.weights.items()}, path)
        return {"method": "mtp"}

    def target_states(self, token_ids):
        return self.target.model(token_ids).last_hidden_state

    def forward(self, next_token_ids, hidden):
        w, config, layer = self.weights, self.config, "mtp.layers.0"

        def norm(x, name):
            return rms(x, 1 + w[f"{name}.weight"])

        embedded = norm(self.target.model.embed_tokens(next_token_ids), "mtp.pre_fc_norm_embedding")
        x = torch.cat([embedded, norm(hidden, "mtp.pre_fc_norm_hidden")], -1) @ w["mtp.fc.weight"].T
        normed, dim = norm(x, f"{layer}.input_layernorm"), config.head_dim
        q, k, v = (normed @ w[f"{layer}.self_attn.{each}_proj.weight"].T for each in "qkv")
        (q, gate), k, v = q.unflatten(2, (-1, 2, dim)).unbind(3), k.unflatten(2, (-1, dim)), v.unflatten(2, (-1, dim))
        q, k = norm(q, f"{layer}.self_attn.q_norm"), norm(k, f"{layer}.self_attn.k_norm")
        attended = attend(q, k, v, config.rope_parameters["rope_theta"], dim // 4) * gate.flatten(2).sigmoid()
        x = x + attended @ w[f"{layer}.self_attn.o_proj.weight"].T
        normed, name = norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp"
        x = x + (experts(w, name, normed, config) if f"{name}.gate.weight" in w else mlp(w, name, normed))
        return norm(x, "mtp.norm")

    def logits(self, hidden):
        return self.target.lm_head(hidden)


class GlmMtp(Mtp):
    """DeepSeek-V3's module around a layer of GLM or DeepSeek, which is transformers' own."""

    def __init__(self, target, folder):
        self.target, self.folder, self.block = target, folder, target.model.layers[-2]
        count, width = target.config.num_hidden_layers, target.config.hidden_size
        self.layer, copied = f"model.layers.{count}.", f"model.layers.{count - 2}."
        shapes = {f"{name}.weight": (width,) for name in ("enorm", "hnorm", "shared_head.norm")}
        self.own = random_like(shapes | {"eh_proj.weight": (width, 2 * width)})
        self.own = {name: each + (each.dim() == 1) for name, each in self.own.items()}
        stored = load_file(f"{folder}/model.safetensors")
        block = {name.removeprefix(copied): each.clone() for name, each in stored.items() if name.startswith(copied)}
        self.weights = {self.layer + name: each for name, each in (self.own | block).items()}

    def forward(self, next_token_ids, hidden):
        w, model, eps = self.own, self.target.model, self.target.config.rms_norm_eps
        both = [rms(model.embed_tokens(next_token_ids), w["enorm.weight"], eps), rms(hidden, w["hnorm.weight"], eps)]
        x, tokens = torch.cat(both, -1) @ w["eh_proj.weight"].T, hidden.shape[1]
        causal = torch.full((1, 1, tokens, tokens), -torch.inf).triu(1)
        x = self.block(x, attention_mask=causal, position_embeddings=model.rotary_emb(x, torch.arange(tokens)[None]))
        return rms(x, w["shared_head.norm.weight"], eps)


class Eagle3:
    """In the original format, or in that of `speculators`, with its own embedding, layers and order of norm."""

    def __init__(self, target, folder, speculators=False, draft_tokens=None):
        self.target, self.folder, self.speculators = target, Path(folder), speculators
        width, layers, vocab = (
            getattr(target.config, key) for key in ("hidden_size", "num_hidden_layers", "vocab_size")
        )
        self.draft_tokens = torch.tensor(draft_tokens or [token for token in range(vocab) if token % 5 != 1])
        self.layer = layer = "layers.0" if speculators else "midlayer"
        self.tapped = [0, 1, layers - 1] if speculators else [2, layers // 2, layers - 3]
        matrices = {"q": (width, 2 * width), "k": (width // 2, 2 * width), "v": (width // 2, 2 * width)}
        shapes = {f"{layer}.self_attn.{name}_proj": shape for name, shape in (matrices | {"o": (width, width)}).items()}
        shapes |= {f"{layer}.mlp.{name}_proj": (96, width) for name in ("gate", "up")}
        shapes |= {f"{layer}.mlp.down_proj": (width, 96), "fc": (width, 3 * width), "norm": (width,)}
        shapes |= {
            f"{layer}.{name}": (width,) for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")
        }
        shapes |= {"lm_head": (len(self.draft_tokens), width)} | (
            {"embed_tokens": (vocab, width)} if speculators else {}
        )
        self.weights = {f"{name}.weight": each + (each.dim() == 1) for name, each in random_like(shapes).items()}

    def save(self):
        target, size = self.target.config, len(self.draft_tokens)
        llama = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
        llama |= {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size, "intermediate_size": 96}
        llama |= {"rope_theta": ROPE_THETA, "rms_norm_eps": 1e-6}
        config = llama | {"architectures": ["LlamaForCausalLMEagle3"]}
        if self.speculators:
            config = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
            config |= {"transformer_layer_config": llama, "norm_before_residual": True}
            config |= {"eagle_aux_hidden_state_layer_ids": self.tapped}
        self.folder.mkdir(exist_ok=True)
        (self.folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": size}))
        maps = {
            "d2t": self.draft_tokens - torch.arange(size),
            "t2d": torch.isin(torch.arange(target.vocab_size), self.draft_tokens),
        }
        save_file(
            {name: each.detach() for name, each in self.weights.items()} | maps, self.folder / "model.safetensors"
        )
        return {"method": "eagle3", "model": str(self.folder)}

    def target_states(self, token_ids):
        inputs = self.target.model(token_ids, output_hidden_states=True).hidden_states
        return torch.cat([inputs[n] for n in self.tapped], -1) @ self.weights["fc.weight"].T

    def forward(self, next_token_ids, hidden):
        w, layer, dim = self.weights, self.layer, hidden.shape[-1] // 4
        embedded = w.get("embed_tokens.weight", self.target.model.embed_tokens.weight)[next_token_ids]
        normed = rms(hidden, w[f"{layer}.hidden_norm.weight"])
        both = torch.cat([rms(embedded, w[f"{layer}.input_layernorm.weight"]), normed], -1)
        q, k, v = ((both @ w[f"{layer}.self_attn.{each}_proj.weight"].T).unflatten(2, (-1, dim)) for each in "qkv")
        x = normed if self.speculators else hidden
        x = x + attend(q, k, v, ROPE_THETA, dim) @ w[f"{layer}.self_attn.o_proj.weight"].T
        return x + mlp(w, f"{layer}.mlp", rms(x, w[f"{layer}.post_attention_layernorm.weight"]))

    def logits(self, hidden):
        own = rms(hidden, self.weights["norm.weight"]) @ self.weights["lm_head.weight"].T
        return own.new_full((*own.shape[:-1], self.target.config.vocab_size), -torch.inf).index_copy(
            -1, self.draft_tokens, own
        )


@torch.no_grad()
def draft_logits(head, token_ids, count):
    """[count, vocabulary]: the logits of the greedy drafts that follow these tokens."""
    tokens = torch.tensor([token_ids])
    hidden, next_tokens, logits = head.target_states(tokens[:, :-1]), tokens[:, 1:], []
    for _ in range(count):
        last = head.forward(next_tokens, hidden)[:, -1:]
        logits.append(head.logits(last))
        hidden, next_tokens = torch.cat([hidden, last], 1), torch.cat([next_tokens, logits[-1].argmax(-1)], 1)
    return torch.cat(logits, 1)[0]
