"""The models that the benchmarks share."""

import json
from pathlib import Path

import torch
import transformers

EXAMPLES = Path(__file__).parent.parent / "examples"


def llama(hidden, mlp, layers, heads, kv_heads, vocabulary, tied=False):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config = transformers.LlamaConfig(**sizes, **attention, tie_word_embeddings=tied, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def gpt(hidden, layers, heads, vocabulary):
    """Megatron's GPT: layer norms, GELU, biases and rotary positions."""
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_hidden_layers": layers}
    config = transformers.GPTNeoXConfig(
        **sizes, num_attention_heads=heads, vocab_size=vocabulary, use_parallel_residual=False, use_cache=False
    )
    return transformers.GPTNeoXForCausalLM(config)


def on_meta(name):
    """A model of which `examples` has the configuration, such as "llama3/8b"."""
    settings = json.loads((EXAMPLES / f"{name}.json").read_text()) | {"use_cache": False}
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))


def tokens(model, rows, length):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (rows, length), generator=generator).to(model.device)
    return {"input_ids": ids, "labels": ids}
