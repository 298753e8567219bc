"""All that knows transformers, diffusers or peft. A library is imported only once the user has one of its models."""

from shardwright.checkpoint.libraries import LIBRARIES
from shardwright.integrations.pretrained import Diffusers, Transformers

LIBRARIES += [Transformers(), Diffusers()]
