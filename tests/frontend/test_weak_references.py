"""Weak references and weak containers trace whole, and no trace keeps their keys alive."""

import gc
import weakref

import pytest
import torch

import fastexec
from tests.python_harness import FEW, MANY, compare, outcome, traced, untraceable

X = torch.arange(3.0)


class Node:
    def __init__(self, scale=1):
        self.scale = scale


@traced
def test_one_trace_serves_all_keys_of_a_weak_key_dictionary(jit):
    cache = weakref.WeakKeyDictionary()

    def fn(node, x):
        if node not in cache:
            cache[node] = x * 2
        return cache[node] + cache.get(node, 5), len(x)

    jitted, kept = jit(fn, **FEW), []
    for step in MANY:
        node = Node()
        yield jitted(node, X + step), jitted(node, X), len(cache)
        if step % 2:
            kept.append(node)
        del node
        gc.collect(0 if step < MANY[-1] else 2)
    yield set(cache) == set(kept)


def test_keys_that_are_one_object_in_some_calls(native_guards):
    def story(jit):
        totals, first, second = weakref.WeakKeyDictionary(), Node(), Node()

        def fn(a, b):
            totals[a] = totals.setdefault(a, X) + 1
            result = totals.get(b), totals.pop(b, None), b in totals, a in totals
            if a in totals and a.scale > 1:
                del totals[a]
            return result

        jitted = jit(fn)
        for pair in [(first, second), (first, first), (second, first), (Node(2), second)] * 2:
            yield jitted(*pair), totals.get(first), totals.get(second), len(totals)

    compare(story, strict=True, fastexec_native=native_guards)


@traced
def test_a_missing_key_raises(jit):
    scales, seen, node = weakref.WeakKeyDictionary(), weakref.WeakSet(), Node()

    def fn(node):
        try:
            seen.remove(node)
            return X * scales[node]
        except KeyError:
            return X

    jitted = jit(fn)
    for change in (list, lambda: seen.add(node), lambda: (seen.add(node), scales.update({node: 3}))):
        change()
        yield jitted(node), len(seen)


@traced
def test_a_weak_set(jit):
    seen = weakref.WeakSet()

    def fn(node, other):
        is_new = node not in seen
        seen.add(node)
        seen.discard(other)
        return X * is_new, node in seen

    jitted, nodes = jit(fn, **FEW), [Node() for _ in MANY]
    for node in nodes:
        yield jitted(node, nodes[0]), jitted(node, nodes[1]), [each in seen for each in nodes]
    del node, nodes[5:]
    gc.collect()
    yield len(seen)


@traced
def test_a_weak_value_dictionary(jit):
    cache = weakref.WeakValueDictionary()

    def fn(name, x):
        found = cache.get(name)
        if found is None:
            found = cache[name] = x * 2
        return found

    jitted = jit(fn)
    for step in range(3):
        held = jitted("a", X + step)
        yield held.clone(), jitted("a", X) is held, jitted("b", X).clone()
        del held
        gc.collect()
        yield len(cache)


@traced
def test_counting_and_listing(jit):
    nodes = [Node(scale) for scale in (1, 2, 3)]
    keyed, members = weakref.WeakKeyDictionary({each: X * each.scale for each in nodes}), weakref.WeakSet(nodes)
    named = weakref.WeakValueDictionary(enumerate(nodes))

    def fn():
        total = sum(node.scale * value for node, value in keyed.items()) + sum(each.scale for each in members)
        return total, [each.scale for each in named.values()], list(named), len(keyed), len(named), bool(members)

    jitted = jit(fn)
    while nodes:
        yield jitted(), jitted()
        nodes.pop()
        gc.collect()
    yield jitted()


@traced
def test_references_as_keys_of_plain_containers_and_as_results(jit):
    counts = {}

    def fn(node, other):
        reference, visited = weakref.ref(node), weakref.WeakSet()
        counts[reference] = counts.get(reference, X) + reference().scale
        visited.add(node)
        return reference, other in visited

    jitted, nodes = jit(fn, **FEW), [Node() for _ in MANY]
    for node in nodes * 2:
        reference, is_first = jitted(node, nodes[0])
        yield reference is weakref.ref(node), is_first, counts[weakref.ref(node)]


@pytest.mark.parametrize("ask", ["reference", "value", "length"])
def test_an_object_that_the_call_lets_go_of_is_gone(ask):
    def story(jit):
        holder = Node([Node()])
        reference, named = weakref.ref(holder.scale[0]), weakref.WeakValueDictionary(a=holder.scale[0])

        def fn():
            holder.scale = None
            return X * (reference() is None if ask == "reference" else "a" in named if ask == "value" else len(named))

        yield jit(fn)()

    untraceable(story)()


@untraceable
def test_a_value_that_nobody_holds_is_gone(jit):
    named = weakref.WeakValueDictionary()

    def fn():
        named["a"] = Node()
        return X * ("a" in named)

    yield jit(fn)()


def test_keys_that_compare_by_value_are_left_to_python():
    class Named(Node):
        __hash__, __eq__ = lambda self: self.scale, lambda self, other: self.scale == other.scale

    def story(jit):
        cache = weakref.WeakKeyDictionary()

        def fn(a, b):
            cache[a] = X
            return b in cache

        jitted = jit(fn)
        yield jitted(Named(1), Named(2)), jitted(Named(1), Named(1))

    untraceable(story)()
    assert outcome(fastexec.jit(lambda key: key in weakref.WeakSet(), strict=True), 3) is False
