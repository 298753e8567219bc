"""Minimise a sum of cost tables with HiGHS, as an oracle."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse

Term = tuple[tuple[int, ...], int]  # its variables, and the index of its table
TIME_LIMIT = 120.0


def solve_integer_program(terms: Sequence[Term], tables: Sequence[NDArray[np.float64]]) -> dict[int, int]:
    """A binary for each value of a variable, and an indicator for each entry of a table that must agree with them."""
    sizes = {v: size for scope, table in terms for v, size in zip(scope, tables[table].shape, strict=True)}
    starts = dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))
    binaries = column = sum(sizes.values())
    costs, row = [np.zeros(binaries)], len(sizes)
    entries = [
        (np.full(size, index), starts[v] + np.arange(size), 1.0) for index, (v, size) in enumerate(sizes.items())
    ]
    for scope, index in terms:
        table = tables[index] - tables[index].min()
        if len(scope) == 1:
            costs[0][starts[scope[0]] : starts[scope[0]] + table.size] += table
            continue
        for variable, values in zip(scope, np.indices(table.shape), strict=True):
            each = np.arange(sizes[variable])
            entries += [
                (row + values.ravel(), column + np.arange(table.size), 1.0),
                (row + each, starts[variable] + each, -1.0),
            ]
            row += sizes[variable]
        costs.append(table.ravel())
        column += table.size

    rows, columns = (np.concatenate([entry[part] for entry in entries]) for part in (0, 1))
    signs = np.concatenate([np.full(len(entry[0]), entry[2]) for entry in entries])
    targets, objective = (np.arange(row) < len(sizes)).astype(float), np.concatenate(costs)
    scale = np.median(objective[objective > 0]) if objective.any() else 1.0
    result = optimize.milp(
        np.minimum(1e3 * objective / scale, 1e12),  # HiGHS's tolerances are absolute
        constraints=optimize.LinearConstraint(sparse.csr_array((signs, (rows, columns))), targets, targets),
        integrality=np.arange(column) < binaries,
        bounds=optimize.Bounds(0, 1),
        options={"time_limit": TIME_LIMIT, "mip_rel_gap": 0},
    )
    assert result.success, result.message
    return {v: int(result.x[starts[v] : starts[v] + size].argmax()) for v, size in sizes.items()}
