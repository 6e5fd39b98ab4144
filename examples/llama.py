"""Port a Llama model to JAX, shard it over the devices and continue a prompt.

Usage: python examples/llama.py [SOURCE] [PROMPT]
"""

import argparse
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer

import xbuf

SOURCE = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
SHARD = {"head": "model", "mlp": "model", "vocab": "model"}


def port(checkpoint, devices=4):
    """Describe the parameters as the model below wants them, on that many devices. No weight is read."""
    config = json.loads(checkpoint.read_file("config.json"))
    heads = config.get("num_key_value_heads") or config["num_attention_heads"]
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    def layers(name):
        return checkpoint.stack("model.layers.{layer}." + name + ".weight")

    def attention(name, pattern):
        # "head" counts key-value heads, each with its "group" of query heads, so padding it to fit
        # the devices keeps their ratio. A head of zeros adds nothing to the output.
        view = layers("self_attn." + name).rearrange(pattern, head=heads, dim=dim)
        return view.pad(head=devices * math.ceil(heads / devices))

    views = {
        "embed": checkpoint["model.embed_tokens.weight"].with_tags("vocab embed"),
        "layers": {
            "attn_norm": layers("input_layernorm").with_tags("layer embed"),
            "q": attention("q_proj", "layer (head group dim) embed -> layer embed head group dim"),
            "k": attention("k_proj", "layer (head dim) embed -> layer embed head dim"),
            "v": attention("v_proj", "layer (head dim) embed -> layer embed head dim"),
            "o": attention("o_proj", "layer embed (head group dim) -> layer head group dim embed"),
            "mlp_norm": layers("post_attention_layernorm").with_tags("layer embed"),
            "gate": layers("mlp.gate_proj").rearrange("layer mlp embed -> layer embed mlp"),
            "up": layers("mlp.up_proj").rearrange("layer mlp embed -> layer embed mlp"),
            "down": layers("mlp.down_proj").rearrange("layer embed mlp -> layer mlp embed"),
        },
        "norm": checkpoint["model.norm.weight"].with_tags("embed"),
    }
    if "lm_head.weight" in checkpoint:
        views["unembed"] = checkpoint["lm_head.weight"].rearrange("vocab embed -> embed vocab")
    return views


def forward(config, params, tokens):
    """Return the logits of the token that follows each of `tokens`."""
    rope = config.get("rope_parameters", config)
    if config.get("rope_scaling") or rope.get("rope_type", "default") != "default":
        raise NotImplementedError("This model scales its rotary embedding: add that to `rotate`.")

    def norm(x, scale):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config["rms_norm_eps"]) * scale

    def rotate(x):
        a, b = jnp.split(x, 2, -1)
        speeds = rope.get("rope_theta", 10_000) ** -jnp.linspace(0, 1, a.shape[-1], endpoint=False)
        angles = jnp.outer(jnp.arange(len(tokens)), speeds)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def block(x, w):
        h = norm(x, w["attn_norm"])
        q = rotate(jnp.einsum("te,ehgd->hgtd", h, w["q"]))
        k = rotate(jnp.einsum("se,ehd->hsd", h, w["k"]))
        v = jnp.einsum("se,ehd->hsd", h, w["v"])
        scores = jnp.einsum("hgtd,hsd->hgts", q, k) / math.sqrt(q.shape[-1])
        weights = jax.nn.softmax(scores, where=jnp.tri(len(tokens), dtype=bool))
        x += jnp.einsum("hgts,hsd,hgde->te", weights, v, w["o"])
        h = norm(x, w["mlp_norm"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None

    x, _ = jax.lax.scan(block, params["embed"][tokens], params["layers"])
    return norm(x, params["norm"]) @ params.get("unembed", params["embed"].T)


def generate(config, params, tokenizer, prompt, steps=16):
    """Continue the prompt with the likeliest token, `steps` times or until the text ends."""
    predict = jax.jit(lambda params, tokens: forward(config, params, tokens).argmax(-1))
    tokens = tokenizer.encode(prompt).ids
    length = len(tokens) + steps
    while len(tokens) < length and tokens[-1] != config["eos_token_id"]:
        # One length means one compilation, and causal attention never sees the filler.
        filled = np.pad(tokens, (0, length - len(tokens)))
        tokens.append(predict(params, filled).tolist()[len(tokens) - 1])
    return tokenizer.decode(tokens)


def main(source, prompt):
    checkpoint = xbuf.open(source)
    config = json.loads(checkpoint.read_file("config.json"))
    tokenizer = Tokenizer.from_buffer(checkpoint.read_file("tokenizer.json"))

    mesh = xbuf.Platform.auto().mesh(model=-1)
    plan = xbuf.plan(port(checkpoint, mesh.size), mesh=mesh, shard=SHARD, dtype="float32")
    print(plan, end="\n\n")
    print(generate(config, plan.run(), tokenizer, prompt))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="?", default=SOURCE, help="a local folder or hf://owner/name")
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    if jax.config.jax_num_cpu_devices < 0:
        jax.config.update("jax_num_cpu_devices", 4)  # With no accelerator, the CPU plays four devices.
    main(**vars(parser.parse_args()))
