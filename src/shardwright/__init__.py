"""Run an unmodified PyTorch model across many devices, on a plan found automatically."""

from shardwright import ops
from shardwright.cost.cluster import Cluster
from shardwright.errors import ShardwrightError
from shardwright.layout.mesh import Mesh
from shardwright.planning.plan import Plan
from shardwright.planning.planner import plan
from shardwright.rules.custom import register_rule
from shardwright.runtime.checkpoint import load, save
from shardwright.runtime.export import save_weights
from shardwright.runtime.parallelize import parallelize
from shardwright.runtime.state import full_state_dict
from shardwright.runtime.verify import verify

__all__ = [
    "Cluster",
    "Mesh",
    "Plan",
    "ShardwrightError",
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
