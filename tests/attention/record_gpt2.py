"""Records real queries, keys and values, so that nodes with no network can test on them.

The models read Python's reference manual. gpt2_heads.npz has the four heads with the largest logits in layer 4 of
OpenAI's GPT-2 (MIT licence). distilgpt2_heads.npz has the two whose keys have most in common in layer 0 of Hugging
Face's DistilGPT2 (Apache 2.0). Run `python -m tests.attention.record_gpt2`.
"""

from pathlib import Path
from pydoc_data.topics import topics

import flax.linen as nn
import numpy as np

from examples import gpt, gpt2


def largest_logit(query, key):
    return np.abs(np.einsum("btnd,bsnd->nbts", query, key)).max((1, 2, 3))


def mean_over_spread(_, key):
    return np.linalg.norm(key[0].mean(0), axis=-1) / np.linalg.norm(key[0].std(0), axis=-1)


def record(model, index, merit, count):
    layers = []

    def recording(query, key, value, mask):
        layers.append({"query": np.asarray(query), "key": np.asarray(key), "value": np.asarray(value)})
        return nn.dot_product_attention(query, key, value, mask=mask)

    config, params, tokenizer = gpt2.load(model, recording)
    tokens = tokenizer.encode(" ".join(topics["objects"].split())).ids[:256]
    gpt.GPT(config).apply({"params": params}, np.array([tokens]))
    layer = layers[index]
    heads = np.argsort(merit(layer["query"], layer["key"]))[-count:]
    recorded = {name: array[:, :, heads].astype(np.float16) for name, array in layer.items()}
    np.savez_compressed(Path(__file__).with_name(f"{Path(model).name}_heads.npz"), **recorded)


if __name__ == "__main__":
    record("openai-community/gpt2", 4, largest_logit, 4)
    record("distilbert/distilgpt2", 0, mean_over_spread, 2)
