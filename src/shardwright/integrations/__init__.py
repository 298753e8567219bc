"""All that knows transformers, diffusers, peft or accelerate. None is imported before the user has imported it."""

from shardwright.checkpoint.libraries import LIBRARIES
from shardwright.integrations.accelerator import Accelerate
from shardwright.integrations.methods import Methods
from shardwright.integrations.pretrained import Diffusers, Transformers

LIBRARIES += [Transformers(), Diffusers(), Methods(), Accelerate()]
