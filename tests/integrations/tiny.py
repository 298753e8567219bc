"""A tiny language model, its tokenizer, and trainers' settings."""

import contextlib
import os
import string
from unittest import mock

import torch
import torch.distributed as dist

from tests.support.compare import compute_bound, whole


def llama(seed=0, **changes):
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    config = transformers.LlamaConfig(**sizes | tokens | {"tie_word_embeddings": True} | changes)
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    """Of letters."""
    import tokenizers
    import transformers

    vocabulary = {token: index for index, token in enumerate(["<pad>", "<end>", "?", *string.ascii_lowercase])}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?")),
        pad_token="<pad>",
        eos_token="<end>",
        chat_template="{% for message in messages %}{{ message.content }}<end>{% endfor %}",
    )


def settings(folder, **changes):
    steps = {"max_steps": 4, "logging_steps": 1, "save_steps": 2, "learning_rate": 0.02, "adam_epsilon": 1e-3}
    batches = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    quiet = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": []}
    return {"output_dir": str(folder)} | steps | batches | quiet | changes


def options(style):
    return {"cluster": compute_bound(dist.get_world_size()), "recipe": {style: "ranks"}}


def weights(model):
    return {name: whole(x).detach().clone() for name, x in model.state_dict().items()}


def logged(trainer):
    """All but the times."""
    clocks = ("runtime", "per_second", "time")
    return [{k: v for k, v in entry.items() if not k.endswith(clocks)} for entry in trainer.state.log_history]


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@contextlib.contextmanager
def own_accelerate_state():
    """accelerate keeps its settings in the process, which other tests share."""
    from accelerate.state import AcceleratorState, GradientState

    with mock.patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1"):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
