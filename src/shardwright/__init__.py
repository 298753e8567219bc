"""Run an unmodified PyTorch model across many devices, on a plan found automatically."""

from shardwright import ops
from shardwright.api.parallelize import parallelize
from shardwright.api.verify import verify
from shardwright.checkpoint.export import save_weights
from shardwright.checkpoint.saving import load, save
from shardwright.cost.cluster import Cluster
from shardwright.errors import ShardwrightError
from shardwright.integrations.trainer import attach
from shardwright.layout.mesh import Mesh
from shardwright.planning.plan import Plan
from shardwright.planning.planner import plan
from shardwright.rules.custom import register_rule
from shardwright.tensors.state import full_state_dict

__all__ = [
    "Cluster",
    "Mesh",
    "Plan",
    "ShardwrightError",
    "attach",
    "full_state_dict",
    "load",
    "ops",
    "parallelize",
    "plan",
    "register_rule",
    "save",
    "save_weights",
    "verify",
]
