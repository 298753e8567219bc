"""The first call of `generate`, which a graph can say once its empty cache is taken out."""

from typing import Any

from torch import Tensor, nn

from shardwright.integrations.kinds import is_a
from shardwright.runtime.local import Stateless


def without_empty_cache(module: nn.Module, kwargs: dict[str, Any]) -> Stateless | None:
    """Given none, the model makes such a cache itself. It is worth a capture only if a prompt has several rows."""
    if not isinstance(ids := kwargs.get("input_ids"), Tensor) or not kwargs.get("use_cache"):
        return None
    name = next((name for name, x in kwargs.items() if type(x).__name__ == "DynamicCache"), "")  # releases differ
    cache: Any = kwargs.get(name)
    is_generating = is_a(module, "transformers.generation.utils", "GenerationMixin") and kwargs.get("return_dict")
    if (
        not name
        or not is_generating
        or cache.get_seq_length()
        or cache.offloading
        or len(ids.unique(dim=0)) == len(ids)
    ):
        return None

    def with_cache(result: Any) -> Any:
        made = result.get(name)
        if type(made) is not type(cache) or list(map(type, made.layers)) != list(map(type, cache.layers)):
            return None
        vars(cache).update(vars(made))
        result[name] = cache
        return result

    return Stateless(kwargs | {name: None}, with_cache)
