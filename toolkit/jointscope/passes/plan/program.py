"""Builds a mixed-integer linear program, and solves it with HiGHS. A variable is a column index."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import highspy

Terms = list[tuple[int, float]]  # a linear expression: variables and their coefficients

WORK = 2e8  # about five seconds
_ITERATIONS_TO_START = 20  # what a re-solve costs before its first iteration
_WARM_ITERATIONS = 500
_STATUS = highspy.HighsModelStatus
_MOST_BINARIES = 200
_MOST_NODES = 50
_GAP = 0.03
_INFINITY = highspy.kHighsInf
# Diving heuristics. Each maps a binary's relaxed value to its priority (lowest first) and its rounded value.
Rounding = Callable[[float, bool], tuple[float, float]]
_ROUNDINGS: tuple[Rounding, ...] = (
    lambda value, uses_memory: (value - 1, 0.0) if uses_memory else (1 - value, 1.0),
    lambda value, uses_memory: (1 - value, float(value > 0.3)),
    lambda value, uses_memory: (value, 0.0) if uses_memory else (1 - value, 1.0),
)


class Program:
    """Every variable is at least zero. Equal keys give one variable, and equal rows count once."""

    def __init__(self) -> None:
        self.costs: list[float] = []
        self.uppers: list[float] = []
        self._variables: dict[Hashable, int] = {}
        self.integers: dict[int, bool] = {}
        self.rows: dict[tuple[tuple[tuple[int, float], ...], float, float], None] = {}

    def continuous(self, key: Hashable, cost: float = 0.0, upper: float = _INFINITY) -> int:
        """The variable for `key`, created on first use. Each call adds `cost` to its objective weight."""
        if (variable := self._variables.setdefault(key, len(self.costs))) == len(self.costs):
            self.costs.append(0.0)
            self.uppers.append(upper)
        self.costs[variable] += cost
        return variable

    def binary(self, key: Hashable, cost: float, uses_memory: bool) -> int:
        """A 0/1 variable. If it `uses_memory`, rounding it down is more likely to stay feasible."""
        self.integers[variable := self.continuous(key, cost, 1.0)] = uses_memory
        return variable

    def require(self, terms: Terms, *, least: float = -_INFINITY, most: float = _INFINITY) -> None:
        self.rows[_combined(terms), least, most] = None

    def maximum(self, sums: list[tuple[Terms, float]], cost: float = 0.0) -> int:
        """A variable that is no less than any of `sums`, each a linear expression plus a constant."""
        variable = self.continuous(frozenset((_combined(terms), constant) for terms, constant in sums), cost)
        for terms, constant in sums:
            self.require([*terms, (variable, -1)], most=-constant)
        return variable

    def running_sums(self, changes: Iterable[Terms]) -> list[int]:
        """A variable for the total after each of `changes`, which keeps the rows short."""
        totals: list[int] = []
        for terms in changes:
            if terms or not totals:
                total = self.continuous(object())
                self.require([*terms, *ones(totals[-1:]), (total, -1)], least=0, most=0)
            totals.append(total)
        return totals

    def relaxed_minimum(self, penalty: int) -> float:
        """Infinite unless the variable `penalty` is zero there."""
        search = _Search(self)
        cost = search.run()
        return _INFINITY if search.pays(penalty) else cost

    def minimise(self, good_enough: float, penalty: int | None) -> list[float] | None:
        """The best solution that a fixed effort finds, of those in which the variable `penalty` is zero.

        It stops within 3%, or `good_enough`, of the optimum. The effort is counted in simplex iterations and
        nodes, so that the machine's load does not change the answer.
        """
        search = _Search(self)
        if (bound := search.run()) == _INFINITY or search.pays(penalty):
            return None
        basis = search.solver.getBasis()
        enough = max(bound * (1 + _GAP), bound + good_enough)
        best = None
        least = _INFINITY
        # By itself, HiGHS is slow to find a first good answer to these programs.
        for rounding in (*_ROUNDINGS, None):
            if least <= enough or (best and search.work > WORK):
                break
            search.free_binaries()
            if rounding:
                search.solver.setBasis(basis)
                cost = search.dive(rounding, good_enough, WORK if best else _INFINITY, penalty)
            else:
                cost = search.branch_and_bound(best, good_enough)
            if cost < least and not search.pays(penalty):
                best = list(search.solver.getSolution().col_value)
                least = cost
        return best


class _Search:
    """A program in HiGHS. `work` is its rows times the simplex iterations so far."""

    def __init__(self, program: Program) -> None:
        self._integers = program.integers
        self.work = 0
        self.solver = solver = highspy.Highs()
        solver.setOptionValue("output_flag", False)
        count = len(program.costs)
        solver.addCols(count, program.costs, [0.0] * count, program.uppers, 0, [], [], [])
        for terms, least, most in program.rows:
            row = dict(terms)
            solver.addRow(least, most, len(row), list(row), list(row.values()))

    def run(self) -> float:
        """A warm start that takes long has lost its way numerically, and might go on for minutes."""
        if not (self.work and self._finishes(_WARM_ITERATIONS)):
            self.solver.clearSolver()
            self._finishes(1000 + self.solver.getNumRow())
        return self._cost()

    def _finishes(self, most_iterations: int) -> bool:
        self.solver.setOptionValue("simplex_iteration_limit", most_iterations)
        self.solver.run()
        iterations = self.solver.getInfo().simplex_iteration_count
        self.work += self.solver.getNumRow() * (_ITERATIONS_TO_START + iterations)
        return self.solver.getModelStatus() in (_STATUS.kOptimal, _STATUS.kInfeasible)

    def _cost(self) -> float:
        info = self.solver.getInfo()
        is_feasible = info.primal_solution_status == highspy.kSolutionStatusFeasible
        return info.objective_function_value if is_feasible else _INFINITY

    def pays(self, penalty: int | None) -> bool:
        return penalty is not None and self.solver.getSolution().col_value[penalty] > 1e-7

    def free_binaries(self) -> None:
        count = len(self._integers)
        self.solver.changeColsBounds(count, list(self._integers), [0.0] * count, [1.0] * count)

    def dive(self, rounding: Rounding, good_enough: float, most_work: float, penalty: int | None) -> float:
        """Fixes one fractional binary at a time and re-solves. It rounds the other way if much cheaper."""

        def fixed(variable: int, value: float) -> float:
            self.solver.changeColBounds(variable, value, value)
            return self.run()

        cost = self.run()
        while cost < _INFINITY and self.work < most_work and not self.pays(penalty):
            values = self.solver.getSolution().col_value
            undecided = [
                (*rounding(values[each], uses_memory), each)
                for each, uses_memory in self._integers.items()
                if 1e-5 < values[each] < 1 - 1e-5
            ]
            if not undecided:
                return cost
            _, value, variable = min(undecided)
            before = cost
            cost = fixed(variable, value)
            if cost > before + max(good_enough, 0.01 * before):
                other = fixed(variable, 1 - value)
                cost = other if other < cost else fixed(variable, value)
        return _INFINITY

    def branch_and_bound(self, start: list[float] | None, good_enough: float) -> float:
        """Only the clock could stop HiGHS in its root node, so a large program is left to the dives."""
        count = len(self._integers)
        if count > _MOST_BINARIES:
            return _INFINITY
        self.solver.changeColsIntegrality(count, list(self._integers), [1] * count)
        options = {"mip_rel_gap": _GAP, "mip_abs_gap": good_enough, "mip_max_nodes": _MOST_NODES}
        for name, value in options.items():
            self.solver.setOptionValue(name, value)
        if start:
            self.solver.setSolution(len(start), range(len(start)), start)
        self._finishes(highspy.kHighsIInf)
        return self._cost()


def ones(variables: Iterable[int], factor: float = 1.0) -> Terms:
    return [(variable, factor) for variable in variables]


def _combined(terms: Terms) -> tuple[tuple[int, float], ...]:
    factors: dict[int, float] = defaultdict(float)
    for variable, factor in terms:
        factors[variable] += factor
    return tuple(sorted((each, factor) for each, factor in factors.items() if abs(factor) > 1e-7))
