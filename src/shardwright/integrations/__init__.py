"""All that knows transformers, diffusers, peft or accelerate. None is imported before the user has imported it."""

from shardwright.checkpoint.builders import BUILDERS
from shardwright.checkpoint.libraries import LIBRARIES
from shardwright.integrations.accelerator import Accelerate
from shardwright.integrations.builders import DiffusersBuilder, PeftBuilder, TransformersBuilder
from shardwright.integrations.methods import Methods
from shardwright.integrations.pretrained import Diffusers, Transformers
from shardwright.integrations.tensor_files import Safetensors
from shardwright.rules.experts import GROUPED_PRODUCTS

LIBRARIES += [Transformers(), Diffusers(), Methods(), Accelerate(), Safetensors()]
BUILDERS += [TransformersBuilder(), DiffusersBuilder(), PeftBuilder()]
GROUPED_PRODUCTS.add("transformers::grouped_mm_fallback")
