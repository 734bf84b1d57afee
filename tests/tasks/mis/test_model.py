import networkx
import numpy as np
import pytest
import torch

from scl_hf import IndependentSetConfig, SCLForIndependentSet, SCLTrainer
from scl_hf.tasks.mis import Graph
from scl_hf.tasks.mis.batch import GraphBatch, as_example, collate
from scl_hf.tasks.mis.solvers import kamis
from tests import small, tiny


def new(**settings):
    torch.manual_seed(0)
    return SCLForIndependentSet(IndependentSetConfig(hidden_size=16, num_layers=3, **settings)).eval()


@pytest.fixture(scope="module")
def examples():
    graphs = [Graph.from_networkx(networkx.gnm_random_graph(30 + seed % 7, 70, seed)) for seed in range(100)]
    return [as_example(graph, kamis(graph, 0.003)) for graph in graphs]


@pytest.mark.parametrize("objective", ["scl", "supervised"])
@pytest.mark.parametrize("network", ["light", "gated"])
def test_each_network_learns_to_beat_a_random_order(network, objective, examples, tmp_path):
    args = tiny.arguments(tmp_path, max_steps=120, objective=objective, logging_steps=1000)
    trainer = SCLTrainer(new(network=network), args, train_dataset=examples[:70], eval_dataset=examples[70:])
    trainer.train()
    drops = [
        1
        - len(networkx.maximal_independent_set(networkx.gnm_random_graph(30 + seed % 7, 70, seed), seed=0))
        / e["labels"].sum()
        for seed, e in enumerate(examples[70:], 70)
    ]
    assert trainer.evaluate()["eval_drop"] < np.mean(drops) / 2


@pytest.mark.parametrize("network", ["light", "gated"])
def test_a_prediction_depends_neither_on_the_label_nor_on_the_batch(network, examples):
    model = new(network=network)
    alone = model(**collate([examples[0] | {"labels": np.zeros(30, bool)}])).logits[0]
    torch.testing.assert_close(model(**collate([examples[6], examples[0]])).logits[1, :30], alone)


def test_the_gated_layer_is_equations_17_to_19():
    model, network = new(network="gated"), networkx.gnm_random_graph(6, 8, 0)
    layer, graphs = model.network.layers[0], GraphBatch(**collate([as_example(Graph.from_networkx(network))]))
    x, e = torch.randn(6, 16), torch.randn(16, 16)
    pairs = [(i, j) for i in range(6) for j in sorted(network[i])]
    w1, w2, w4, w5 = layer.nodes(x).chunk(4, 1)
    gates = {pair: edge.sigmoid() for pair, edge in zip(pairs, e, strict=True)}
    sums = [
        w1[i] + sum(gates[i, j] / sum(gates[i, k] for k in network[i]) * w2[j] for j in network[i]) for i in range(6)
    ]
    edges = layer.edge(e) + torch.stack([w4[i] + w5[j] for i, j in pairs])
    expected = x + layer.node_norm(torch.stack(sums)).relu(), e + layer.edge_norm(edges).relu()
    torch.testing.assert_close(layer(x, e, None, graphs), expected, atol=1e-4, rtol=0)


def test_the_size_reward_is_the_expected_nodes_less_the_expected_conflicts():
    batch = collate([as_example(Graph.from_networkx(networkx.path_graph(3)), np.array([1, 0, 1]))])
    plain, rewarded = (new(size_weight=weight, denoising_steps=1)(**batch) for weight in (0, 2))
    a, b, c = plain.logits[0].sigmoid()
    torch.testing.assert_close(3 * (plain.loss - rewarded.loss), 2 * (a + b + c - a * b - b * c))


@pytest.mark.parametrize("objective", ["scl", "supervised"])
def test_scl_and_its_control_get_as_many_candidates_and_users_the_best(objective):
    network = networkx.relabel_nodes(networkx.gnm_random_graph(60, 300, 0), "n{}".format)
    model = new(objective=objective)
    candidates = list(model.candidates(Graph.from_networkx(network), 6, chains=3))
    assert len(candidates) == 18
    assert len({chosen.tobytes() for chosen in candidates}) > 9
    nodes = model.solve(network, 6, chains=3)
    assert len(nodes) == max(map(np.count_nonzero, candidates))
    assert networkx.is_dominating_set(network, nodes)
    assert not network.subgraph(nodes).size()


@pytest.mark.parametrize("network", ["light", "gated"])
def test_graphs_without_edges_are_solved(network):
    assert [new(network=network).solve(networkx.empty_graph(count)) for count in (1, 3)] == [[0], [0, 1, 2]]


def test_a_graph_of_100000_nodes_is_solved():
    edges = np.random.default_rng(0).integers(100_000, size=(300_000, 2))
    nodes = new().solve(Graph.from_edges(100_000, edges), 2, chains=1)
    assert len(nodes) > 20_000
    assert not np.isin(edges[edges[:, 0] != edges[:, 1]], nodes).all(1).any()


def test_predict_writes_a_clique_in_the_files_names_and_keeps_inputs_of_one_name_apart(tmp_path):
    new().save_pretrained(tmp_path / "model")
    inputs = [tmp_path / "g.txt", tmp_path / "g.csv"]
    inputs[0].write_text("$x$ b\nb c\nc $x$\nc d\n")
    inputs[1].write_text("10,20\n")
    small.scl("predict", tmp_path / "model", *inputs, "--clique", "--draw", "--chains=20", "--output_dir", tmp_path)
    assert [(tmp_path / f"{path.name}.clique.txt").read_text() for path in inputs] == ["$x$\nb\nc\n", "10\n20\n"]
    assert (tmp_path / "g.txt.clique.png").exists()


def test_evaluate_scores_against_a_table_of_optima(tmp_path):
    new().save_pretrained(tmp_path / "model")
    (tmp_path / "triangle.txt").write_text("a b\nb c\nc a\n")
    (tmp_path / "two.txt").write_text("a b\nb c\nc a\nd e\ne f\nf d\n")
    (tmp_path / "optima.csv").write_text("File;Optimum;Problem\ntriangle.txt;1;mis\ntwo.txt;4;Clique\n")
    table = small.scores(tmp_path / "model", tmp_path, "--optima", tmp_path / "optima.csv", "--denoising_steps=2")
    assert table.pop("reference") == {"size": 2.5}
    assert len(table) == 5
    assert {(row["size"], row["drop"], row["matched"]) for row in table.values()} == {(2, 0.125, 0.5)}
    (tmp_path / "optima.csv").write_text("file,optimum,problem\ntriangle.txt,2,clique\n")
    with pytest.raises(SystemExit, match="row 2: a set of 3 was found, more than the optimum of 2"):
        small.scl("evaluate", tmp_path / "model", "--optima", tmp_path / "optima.csv")
