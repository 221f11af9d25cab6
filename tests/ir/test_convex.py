from __future__ import annotations

import random

import pytest

from tf_ipu_ops.ir import convex


def grow(parents, colours, siblings=()):
    groups = convex.grow_groups(
        list(parents),
        lambda item: [(parent, None) for parent in parents[item]],
        colours.__getitem__,
        lambda a, b, edges: a if a == b else None,
        siblings,
    )
    return sorted(members for members, _ in groups)


def test_a_diamond_is_one_group():
    assert grow({0: [], 1: [0], 2: [0], 3: [1, 2]}, "aaaa") == [[0, 1, 2, 3]]


def test_no_path_leaves_a_group_and_returns():
    assert grow({0: [], 1: [0], 2: [0, 1]}, "aba") == [[0], [1], [2]]


def test_a_join_that_was_blocked_is_tried_again():
    assert grow({0: [], 1: [0], 2: [0, 1]}, "aaa") == [[0, 1, 2]]


@pytest.mark.parametrize("seed", range(40))
def test_the_groups_of_a_random_graph_have_an_order(seed):
    rng = random.Random(seed)
    parents = {i: rng.sample(range(i), min(i, rng.randint(0, 3))) for i in range(40)}
    colours = rng.choices("aabc", k=40)
    groups = grow(parents, colours, [(*rng.sample(range(40), 2), None) for _ in range(20)])
    home = {item: i for i, members in enumerate(groups) for item in members}
    assert sorted(home) == list(parents) and len(groups) < 40
    assert all(len({colours[item] for item in members}) == 1 for members in groups)
    between = {i: {home[p] for item in members for p in parents[item]} - {i} for i, members in enumerate(groups)}
    assert len(convex.topological_order(between)) == len(groups)


def test_the_order_keeps_to_the_given_one_and_to_preferences_where_it_can():
    parents = {"a": ["c"], "b": [], "c": [], "d": []}
    assert convex.topological_order(parents) == list("bcad")
    assert convex.topological_order(parents, {"b": ["d"]}) == list("cadb")
    assert convex.topological_order(parents, {"c": ["a"]}) == list("bdca")


def test_a_cycle_is_an_error():
    with pytest.raises(ValueError, match="cycle"):
        convex.topological_order({0: [1], 1: [0]})
