"""All that knows a library of models or a trainer. None is imported before the user has imported it."""

from shardwright.capture.foreign import EQUIVALENTS, KERNELS
from shardwright.checkpoint.builders import BUILDERS
from shardwright.checkpoint.libraries import LIBRARIES
from shardwright.integrations.accelerator import Accelerate
from shardwright.integrations.builders import DiffusersBuilder, PeftBuilder, TransformersBuilder
from shardwright.integrations.flash_attention import FLASH_ATTENTION
from shardwright.integrations.generation import Generation
from shardwright.integrations.liger import LIGER
from shardwright.integrations.losses import FusedLosses
from shardwright.integrations.methods import SavePretrained
from shardwright.integrations.optimizers import Optimizers
from shardwright.integrations.prefill import without_empty_cache
from shardwright.integrations.pretrained import Diffusers, Transformers
from shardwright.integrations.quantised import BitsAndBytes
from shardwright.integrations.tensor_files import Safetensors
from shardwright.integrations.triton import KERNEL, TRITON
from shardwright.rules.experts import GROUPED_PRODUCTS
from shardwright.runtime.decoding import LOOPS
from shardwright.runtime.local import STATELESS

LIBRARIES += [Transformers(), Diffusers(), SavePretrained(), Accelerate(), BitsAndBytes(), Safetensors()]
LIBRARIES += [FusedLosses(), Optimizers()]
BUILDERS += [TransformersBuilder(), DiffusersBuilder(), PeftBuilder()]
EQUIVALENTS |= LIGER | FLASH_ATTENTION | TRITON
KERNELS.append(KERNEL)
LOOPS.append(Generation.of)
STATELESS.append(without_empty_cache)
GROUPED_PRODUCTS.add("transformers::grouped_mm_fallback")
