"""The fused losses that treat rows one by one, which capture can't see for itself."""

import inspect
import sys
from collections.abc import Mapping

from torch import nn

from shardwright.capture.foreign import CAST_OPERANDS
from shardwright.checkpoint.libraries import Library
from shardwright.rules.selections import ROW_WISE_FUNCTIONS

WITH_ROWS = {"hidden", "targets", "support_ids", "score_ids"}
WITHOUT = {"weight", "bias", "temperature", "chunk_size", "final_logit_softcapping", "logit_scale", "outputs"}


class FusedLosses(Library):
    def set_up(self, model: nn.Module, kwargs: Mapping[str, object]) -> None:
        """TRL's log-probabilities. A version with an argument of unknown meaning runs on every row."""
        if function := getattr(sys.modules.get("trl.kernels"), "ChunkedLogProbFunction", None):
            names = list(inspect.signature(function.forward).parameters)[1:]
            if set(names) <= WITH_ROWS | WITHOUT:
                ROW_WISE_FUNCTIONS[function] = tuple(index for index, name in enumerate(names) if name in WITH_ROWS)
                if "get_autocast_dtype" in function.forward.__code__.co_names:
                    CAST_OPERANDS[function] = names.index("weight")
