"""The decoder, the solvers and the generators."""

import math
from itertools import combinations

import networkx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scl_hf.tasks.mis import Graph
from scl_hf.tasks.mis.batch import GraphBatch, as_example, collate
from scl_hf.tasks.mis.data import GraphOptions, load_graphs
from scl_hf.tasks.mis.decoding import greedy_sets
from scl_hf.tasks.mis.generators import erdos_renyi, joined_cliques, model_rb
from scl_hf.tasks.mis.solvers import kamis, minimum_degree

networks = st.builds(networkx.gnp_random_graph, st.integers(1, 9), st.floats(0, 1), st.integers(0, 999))


def batch_of(*graphs):
    return GraphBatch(**collate([as_example(Graph.from_networkx(graph)) for graph in graphs]))


def independent_sets(network):
    subsets = (nodes for size in range(len(network) + 1) for nodes in combinations(network, size))
    return [set(nodes) for nodes in subsets if not any(network.has_edge(*pair) for pair in combinations(nodes, 2))]


@given(st.lists(networks, min_size=1, max_size=4), st.integers(0, 999))
def test_the_decoder_gives_the_brute_force_set_that_is_first_by_falling_score(graphs, seed):
    batch = batch_of(*graphs)
    scores = torch.randint(4, batch.mask.shape, generator=torch.Generator().manual_seed(seed)).float()  # with ties
    for network, row, chosen in zip(graphs, scores, greedy_sets(batch, scores), strict=True):
        order = sorted(network, key=lambda node: -row[node])
        expected = max(independent_sets(network), key=lambda nodes: [node in nodes for node in order])
        assert set(chosen.nonzero()[:, 0].tolist()) == expected


def test_scores_that_fall_along_a_long_path_give_every_other_node():
    chosen = greedy_sets(batch_of(networkx.path_graph(5001)), -torch.arange(5001.0)[None])
    assert chosen[0].tolist() == [node % 2 == 0 for node in range(5001)]


@given(networks)
def test_kamis_finds_the_brute_force_optimum_of_small_graphs(network):
    assert kamis(Graph.from_networkx(network), 0.01).sum() == max(map(len, independent_sets(network)))


@given(st.builds(networkx.gnp_random_graph, st.integers(1, 30), st.floats(0, 0.5), st.integers(0, 999)))
def test_minimum_degree_follows_the_rule_on_the_shrinking_graph(network):
    left, expected = network.copy(), set()
    while left:
        expected.add(node := min(left, key=lambda node: (left.degree[node], node)))
        left.remove_nodes_from([node, *left[node]])
    assert set(np.flatnonzero(minimum_degree(Graph.from_networkx(network)))) == expected


@pytest.mark.parametrize(("chosen", "fault"), [([1, 1, 0], "independent"), ([1, 0, 0], "maximal")])
def test_the_check_refuses_a_wrong_set(chosen, fault):
    with pytest.raises(RuntimeError, match=fault):
        Graph.from_networkx(networkx.path_graph(3)).check(np.array(chosen, dtype=bool))


@given(networks)
def test_the_neighbour_sum_and_its_gradient_are_the_adjacency_matrix(network):
    values = torch.randn(len(network), 2, requires_grad=True)
    weights, matrix = torch.randn(len(network), 2), torch.from_numpy(networkx.to_numpy_array(network)).float()
    (sums := batch_of(network).neighbour_sum(values)).backward(weights)
    torch.testing.assert_close((sums, values.grad), (matrix @ values, matrix.T @ weights))


def test_rb_graphs_have_as_many_edges_as_when_made_round_by_round():
    n, k, p, random = 20, 10, 0.45, np.random.default_rng(0)
    a = math.log(k) / math.log(n)

    def literal():
        joined = dict.fromkeys(combinations(range(n), 2), 0)
        for _ in range(math.floor(-a / math.log(1 - p) * n * math.log(n) - 1)):
            pair = tuple(sorted(random.choice(n, 2, replace=False)))
            joined[pair] += min(math.floor(p * n ** (2 * a) + 1e-9), k * k - joined[pair])
        return n * k * (k - 1) // 2 + sum(joined.values())

    graphs = [joined_cliques(n, k, p, random) for _ in range(30)]
    assert np.mean([len(g.edges()) for g in graphs]) == pytest.approx(np.mean([literal() for _ in range(30)]), rel=0.01)
    assert all(set(range(10, 20)) - {13} <= set(graph.around(13)) for graph in graphs)


def test_generated_graphs_have_the_benchmarks_sizes():
    random = np.random.default_rng(0)
    assert all(200 <= len(model_rb(random)) <= 300 for _ in range(20))
    graph = erdos_renyi(random)
    assert 700 <= len(graph) <= 800
    assert len(graph.edges()) / math.comb(len(graph), 2) == pytest.approx(0.15, abs=0.003)


def write_paths(folder, sizes):
    folder.mkdir(parents=True, exist_ok=True)
    for size in sizes:
        (folder / f"{size}.txt").write_text("".join(f"{node} {node + 1}\n" for node in range(size - 1)))


def sizes_in(folder, split, **keys):
    graphs = load_graphs(GraphOptions(dataset_name=str(folder), **keys), split)
    return sorted(len(make()) for _, make in graphs.sources)


def test_a_folder_of_graphs_follows_the_split_policy_of_every_task(tmp_path):
    write_paths(tmp_path / "Training", range(3, 13))
    write_paths(tmp_path / "test", [20])
    train, held_out = (sizes_in(tmp_path, split, eval_size=2) for split in ("train", "validation"))
    assert (len(held_out), sorted(train + held_out), sizes_in(tmp_path, "test")) == (2, [*range(3, 13)], [20])
    assert sizes_in(tmp_path / "Training", "validation", eval_size=2) == held_out
    write_paths(tmp_path / "dev", [30])
    assert (sizes_in(tmp_path, "train"), sizes_in(tmp_path, "validation")) == ([*range(3, 13)], [30])


def test_splits_share_no_graph_and_are_labelled_once(monkeypatch):
    options = GraphOptions(
        train_graphs=4, validation_graphs=4, test_graphs=4, label_seconds=0.002, reference_seconds=0.002
    )

    def contents():
        splits = (load_graphs(options, split) for split in ("train", "validation", "test"))
        return [(example["neighbours"].tobytes(), example["labels"].tobytes()) for split in splits for example in split]

    first = contents()
    assert len({neighbours for neighbours, _ in first}) == 12
    monkeypatch.setattr("scl_hf.tasks.mis.data.kamis", None)
    monkeypatch.setattr("scl_hf.data.cache.code_version", lambda _: "a later release")
    assert contents() == first
