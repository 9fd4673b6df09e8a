"""Builds a mixed-integer linear program, and solves it with HiGHS. A variable is a column index."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import highspy

Terms = list[tuple[int, float]]  # a linear expression: variables and their coefficients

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
        self._uppers: list[float] = []
        self._variables: dict[Hashable, int] = {}
        self._integers: dict[int, bool] = {}
        self._rows: dict[tuple[tuple[tuple[int, float], ...], float, float], None] = {}

    def continuous(self, key: Hashable, cost: float = 0.0, upper: float = _INFINITY) -> int:
        """The variable for `key`, created on first use. Each call adds `cost` to its objective weight."""
        if (variable := self._variables.setdefault(key, len(self.costs))) == len(self.costs):
            self.costs.append(0.0)
            self._uppers.append(upper)
        self.costs[variable] += cost
        return variable

    def binary(self, key: Hashable, cost: float, uses_memory: bool) -> int:
        """A 0/1 variable. If it `uses_memory`, rounding it down is more likely to stay feasible."""
        self._integers[variable := self.continuous(key, cost, 1.0)] = uses_memory
        return variable

    def require(self, terms: Terms, *, least: float = -_INFINITY, most: float = _INFINITY) -> None:
        self._rows[_combined(terms), least, most] = None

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

    def minimise(self, seconds: float, good_enough: float) -> list[float] | None:
        """The best solution found in about `seconds`. It stops within 3%, or `good_enough`, of the optimum.

        There is no deadline until a first solution exists, or a busy machine would report that none does.
        """
        deadline = time.perf_counter() + seconds
        solver = highspy.Highs()
        integers = list(self._integers)
        for name, value in {"output_flag": False, "mip_rel_gap": _GAP, "mip_abs_gap": good_enough}.items():
            solver.setOptionValue(name, value)
        solver.addCols(len(self.costs), self.costs, [0.0] * len(self.costs), self._uppers, 0, [], [], [])
        for terms, least, most in self._rows:
            row = dict(terms)
            solver.addRow(least, most, len(row), list(row), list(row.values()))
        if (bound := _run(solver)) == _INFINITY:
            return None
        basis = solver.getBasis()
        enough = max(bound * (1 + _GAP), bound + good_enough)
        best = None
        least = _INFINITY
        # By itself, HiGHS is slow to find a first good answer to these programs.
        for rounding in (*_ROUNDINGS, None):
            now = time.perf_counter()
            end = deadline if best else _INFINITY if rounding else now + 2 * seconds
            if least <= enough or now > end:
                break
            solver.changeColsBounds(len(integers), integers, [0.0] * len(integers), [1.0] * len(integers))
            if rounding:
                solver.setBasis(basis)
                cost = self._dive(solver, rounding, good_enough, end)
            else:
                solver.changeColsIntegrality(len(integers), integers, [1] * len(integers))
                solver.setOptionValue("time_limit", end - now)
                if best:
                    solver.setSolution(len(best), range(len(best)), best)
                cost = _run(solver)
            if cost < least:
                best = list(solver.getSolution().col_value)
                least = cost
        return best

    def _dive(self, solver: highspy.Highs, rounding: Rounding, good_enough: float, end: float) -> float:
        """Fixes one fractional binary at a time and re-solves. It rounds the other way if much cheaper."""

        def fixed(variable: int, value: float) -> float:
            solver.changeColBounds(variable, value, value)
            return _run(solver)

        cost = _run(solver)
        while cost < _INFINITY and time.perf_counter() < end:
            values = solver.getSolution().col_value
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


def _run(solver: highspy.Highs) -> float:
    solver.run()
    info = solver.getInfo()
    is_feasible = info.primal_solution_status == highspy.kSolutionStatusFeasible
    return info.objective_function_value if is_feasible else _INFINITY


def ones(variables: Iterable[int], factor: float = 1.0) -> Terms:
    return [(variable, factor) for variable in variables]


def _combined(terms: Terms) -> tuple[tuple[int, float], ...]:
    factors: dict[int, float] = defaultdict(float)
    for variable, factor in terms:
        factors[variable] += factor
    return tuple(sorted((each, round(factor, 7)) for each, factor in factors.items() if abs(factor) > 1e-7))
