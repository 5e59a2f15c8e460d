"""Writes gpt2_heads.npz: real queries, keys and values, so that nodes with no network can test on them.

They are those of OpenAI's GPT-2 (MIT licence) reading Python's reference manual: the four heads of layer 4 whose
logits are largest. Run `python -m tests.attention.record_gpt2`.
"""

from pathlib import Path
from pydoc_data.topics import topics

import flax.linen as nn
import numpy as np

from examples import gpt, gpt2


def main():
    layers = []

    def recording(query, key, value, mask):
        layers.append({"query": np.asarray(query), "key": np.asarray(key), "value": np.asarray(value)})
        return nn.dot_product_attention(query, key, value, mask=mask)

    config, params, tokenizer = gpt2.load("openai-community/gpt2", recording)
    tokens = tokenizer.encode(" ".join(topics["objects"].split())).ids[:256]
    gpt.GPT(config).apply({"params": params}, np.array([tokens]))
    layer = layers[4]
    largest = np.abs(np.einsum("btnd,bsnd->nbts", layer["query"], layer["key"])).max((1, 2, 3))
    heads = np.argsort(largest)[-4:]
    print("Largest logits:", largest[heads] / 8)
    recorded = {name: array[:, :, heads].astype(np.float16) for name, array in layer.items()}
    np.savez_compressed(Path(__file__).with_name("gpt2_heads.npz"), **recorded)


if __name__ == "__main__":
    main()
