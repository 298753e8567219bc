"""Any solution's step, lowered and simulated."""

from shardwright.layout.layout import replicated
from shardwright.layout.mesh import coordinates
from shardwright.lowering.program import Program
from shardwright.lowering.solution import Solution
from shardwright.pipeline.pieces import Pieces
from shardwright.prediction.profile import whole_step
from shardwright.prediction.simulator import Bytes, Simulation, Stage, in_turns
from shardwright.prediction.stages import Stages
from shardwright.prediction.state import State


def simulate(solution: Solution, plain: Bytes | None = None) -> Simulation:
    if solution.staging:
        stages = list(map(Stages(solution).stage, range(solution.staging.stages)))
        return Simulation(solution, stages, lambda value: replicated(solution.mesh), plain)  # any stage may read it
    program = Program(solution, 0)
    (profile, parked), weights = whole_step(program), list(dict.fromkeys(solution.graph.parameters.values()))
    state = State(solution, weights, program.backward(program.usual).taps)
    actions = in_turns(profile.cost("forward"), profile.cost("backward"), solution)
    return Simulation(solution, [Stage(state, [actions], parked=parked)], program.input_layout, plain)


def first_program(solution: Solution, rank: int) -> Program:
    """The one that a rank's first forward runs."""
    if not (staging := solution.staging):
        return Program(solution, rank)
    stage = coordinates(solution.mesh, rank)[solution.mesh.names.index(staging.axis)] if staging.axis else 0
    return Program(Pieces(solution).chunk(stage).solution, rank, aliases=True)
