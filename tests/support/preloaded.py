"""What the server that ranks fork from imports for all of them."""

import contextlib
import gc
import importlib

from tests.support.pool import collect_rarely

MODULES = """
pytest shardwright sympy.physics.units sympy.tensor.tensor torch._inductor.compile_fx torch.distributed.checkpoint
torch.distributed.fsdp transformers.models.gpt2.modeling_gpt2 transformers.models.llama.modeling_llama
transformers.trainer peft datasets trl.trainer.sft_trainer trl.trainer.dpo_trainer lightning
"""

gc.disable()
for name in MODULES.split():
    with contextlib.suppress(ImportError):  # only the tests that need it should fail
        importlib.import_module(name)
collect_rarely()
gc.enable()
