"""Finds each head in a joint graph, with its loss and their backward, and puts a `chunked` op in their place.

A head is a matmul with a wide result, the logits, that forward only reduces or returns.
"""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from torch import fx

from jointscope.fx import editing
from jointscope.internals import chunk_ops, effects, fx_meta, partitions
from jointscope.passes.chunking import linearity
from jointscope.passes.chunking.rows import NotRowWise, Rows, Rule

_WIDER = 2  # a head's result has at least this many times the columns of its input
_STRETCH = "jointscope_stretch"
# What a `chunked` op computes from the logits. If forward cannot do both, there is an op in either graph.
Scope = Literal["its loss", "its gradients", "its loss and gradients"]


@dataclass(frozen=True)
class Stretch:
    """What a `chunked` op computes. `body` has a placeholder for each of its arguments."""

    body: fx.Graph
    rows: Rows
    rules: dict[fx.Node, Rule]
    head: fx.Node  # in the joint graph
    scope: Scope


def chunked(*inputs: Any) -> NoReturn:
    """Stands for a `Stretch` while the graph is partitioned and planned."""
    raise AssertionError("It should have been unrolled.")


def stretch_of(node: fx.Node) -> Stretch | None:
    return node.meta[_STRETCH] if node.target is chunked else None


def chunk_heads(joint: fx.GraphModule, least_bytes: int) -> tuple[fx.GraphModule | None, list[str]]:
    """A copy of `joint` with the heads chunked, if it has any, and why each other head was left whole."""
    names = [node.name for node in _heads(joint.graph, least_bytes)]
    found, obstacles = None, []
    for name in names:
        module = editing.copy_of(found or joint)
        _decompose_losses(module.graph)
        try:
            for head in [node for node in module.graph.nodes if node.name == name]:
                _Head(head).outline()
                found = module
        except NotRowWise as error:
            obstacles.append(str(error))
    if found:
        found.recompile()
    return found, obstacles


def _heads(graph: fx.Graph, least_bytes: int) -> Iterator[fx.Node]:
    forward = set(graph.nodes) - _descendants(filter(fx_meta.is_tangent, graph.nodes))
    for node in sorted(forward):
        if effects.short_name(node) in ("mm", "addmm") and _is_head(node, forward, least_bytes):
            yield node


def _is_head(matmul: fx.Node, forward: set[fx.Node], least_bytes: int) -> bool:
    arguments: Any = matmul.args
    inputs, logits = fx_meta.tensors_of(arguments[-2], matmul)
    if fx_meta.numel(logits) < _WIDER * fx_meta.numel(inputs) or fx_meta.tensor_bytes(logits) < least_bytes:
        return False
    wide = _descendants([matmul], lambda each: each in forward and is_wide(each, matmul))
    readers = {user for each in wide for user in each.users} & forward
    return any(map(effects.is_reduction, readers)) and not any(map(effects.is_compute_intensive, readers))


def is_wide(node: fx.Node, head: fx.Node) -> bool:
    """Whether it is about as large as the logits. The head's own gradients do not count, however large."""
    return _has_logits_size(node, head) and not effects.is_compute_intensive(node)


def _has_logits_size(node: fx.Node, head: fx.Node) -> bool:
    """Whether it has over half as many elements. Inductor may have padded the logits, so sizes can differ."""
    size, logits = (sum(map(fx_meta.numel, fx_meta.tensors_of(each))) for each in (node, head))
    return _WIDER * size > logits


def _descendants(
    nodes: Iterable[fx.Node], include: Callable[[fx.Node], bool] = lambda node: True
) -> set[fx.Node]:
    found = set(nodes)
    for node in (pending := list(found)):
        fresh = [user for user in node.users if user not in found and include(user)]
        found.update(fresh)
        pending += fresh
    return found


def _decompose_losses(graph: fx.Graph) -> None:
    """Under aot_eager, nll_loss is one op that both picks from each row and averages over them."""
    for node in [each for each in graph.nodes if effects.short_name(each).startswith("nll_loss_")]:
        parts = chunk_ops.decomposition_of(node)
        for part in parts.nodes:
            part.meta |= editing.provenance(node)
            part.name = f"{node.name}_{part.name}"
        given = dict(zip(parts.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(parts, given)
        for old in [node] if isinstance(results, fx.Node) else list(node.users):
            old.replace_all_uses_with(results if old is node else results[old.args[1]])
    graph.eliminate_dead_code(partitions.must_run)


class _Head:
    """`wide` has the tensors of the logits' size, and `narrow` the smaller ones that are made from them."""

    def __init__(self, head: fx.Node) -> None:
        self._head = head
        self._graph = head.graph
        self._rows = Rows(fx_meta.value_of(head).shape[0])
        self._rules = {head: self._rows.rule(head, {})}
        self._wide = {head}
        self._narrow: set[fx.Node] = set()
        for node in self._graph.nodes:
            if node.op != "output" and not self._wide.isdisjoint(node.all_input_nodes):
                wide = {each: self._rules[each] for each in self._wide.intersection(node.all_input_nodes)}
                rule = self._rules[node] = self._rows.rule(node, wide)
                (self._wide if rule.result != "sum" and is_wide(node, head) else self._narrow).add(node)
        self._add_wide_operands()
        # Logits that are returned exist whole in any case, so forward's chunks read them.
        returned = self._wide.intersection(self._graph.output_node().all_input_nodes)
        whole = fx_meta.with_ancestors(returned, self._wide.__contains__)
        self._returned = {node for node in whole if effects.is_compute_intensive(node)}
        self._wide -= self._returned

    def _add_wide_operands(self) -> None:
        """Such as the one-hot labels, or a teacher's logits."""
        for node in reversed(self._graph.nodes):
            rules = (self._rules[user] for user in node.users if user in self._rules)
            if node in self._rules or not any(rule.operands.get(node) == "rows" for rule in rules):
                continue
            if _has_logits_size(node, self._head):
                with contextlib.suppress(NotRowWise):  # then it is made whole, and the chunks read it
                    if (rule := self._rows.rule(node, {})).result == "rows":
                        self._rules[node] = rule
                        self._wide.add(node)

    def outline(self) -> None:
        late = _descendants(filter(fx_meta.is_tangent, self._graph.nodes))
        gradients = self._narrow & late
        dependents = set(fx_meta.with_ancestors(gradients, late.__contains__))
        try:
            everything = self._members(self._narrow) if linearity.are_linear(dependents) else None
        except NotRowWise:  # backward needs the whole loss first, as that of loss.exp() does
            everything = None
        if everything:
            linearity.run_on_one(dependents, everything)
            self._replace(self._members(self._narrow), "its loss and gradients")
        else:
            self._replace(self._members(self._narrow - late), "its loss")
            self._wide |= self._returned  # the caller may write to them before backward, or free them
            self._replace(self._members(gradients), "its gradients")
        self._graph.eliminate_dead_code(partitions.must_run)
        self._graph.lint()

    def _members(self, results: Collection[fx.Node]) -> dict[fx.Node, Rule]:
        """The rules of the ops that make `results` from the head's inputs, in the graph's order."""
        members = set(fx_meta.with_ancestors(results, self._wide.__contains__))
        while between := self._between(members):
            members = set(fx_meta.with_ancestors(members | between, self._wide.__contains__))
        rules: dict[fx.Node, Rule] = {}
        for node in sorted(members):
            rules[node] = self._rows.rule(node, rules)
        return rules

    def _between(self, members: set[fx.Node]) -> set[fx.Node]:
        """The other ops on paths between `members`. Forward's chunks read whole tensors, so end a path."""
        after = _descendants(members, lambda each: not (its := stretch_of(each)) or its.head != self._head)
        return set(fx_meta.with_ancestors(members, after.__contains__)) - members

    def _replace(self, rules: dict[fx.Node, Rule], scope: Scope) -> None:
        results = [node for node in rules if node not in self._wide]
        if not results:
            return
        inputs = list(
            dict.fromkeys(each for node in rules for each in node.all_input_nodes if each not in rules)
        )
        if mutated := partitions.mutated_placeholders(self._graph).intersection(map(effects.base_of, inputs)):
            raise NotRowWise(min(min(mutated).users), "reads an input that the step mutates")
        body = fx.Graph()
        copies = {source: body.placeholder(source.name) for source in inputs}
        for source, placeholder in copies.items():
            placeholder.meta["val"] = fx_meta.value_of(source)
        for node in rules:
            copies[node] = body.node_copy(node, copies.__getitem__)
        body.output([copies[node] for node in results])
        in_body = {
            copies[node]: Rule({copies[each]: how for each, how in rule.operands.items()}, rule.result)
            for node, rule in rules.items()
        }
        with partitions.fake_mode():
            values = tuple(each.new_empty(each.shape) for each in fx_meta.tensors_of(*results))
        op = editing.insert(
            results[0], self._head, f"{self._head.name}_chunked", chunked, *inputs, value=values
        )
        op.meta[_STRETCH] = Stretch(body, self._rows, in_body, self._head, scope)
        for node in sorted(fx_meta.with_ancestors([op], op.__lt__))[1:]:
            if partitions.must_run(node) or effects.is_random(node):
                raise NotRowWise(node, "would have to run sooner")
            op.prepend(node)
        for at, node in enumerate(results):
            result = editing.insert(
                op.next, node, f"{node.name}_whole", operator.getitem, op, at, value=values[at]
            )
            node.replace_all_uses_with(result)
