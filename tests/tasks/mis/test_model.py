import json

import networkx
import numpy as np
import pytest
import torch

from scl_hf import IndependentSetConfig, SCLForIndependentSet, SCLTrainer
from scl_hf.errors import InputError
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


@pytest.mark.parametrize("settings", [{}, {"objective": "supervised"}, {"guess_hints": True}], ids=str)
@pytest.mark.parametrize("network", ["light", "gated"])
def test_each_network_learns_to_beat_a_random_order(network, settings, examples, tmp_path):
    args = tiny.arguments(tmp_path, max_steps=120, logging_steps=1000)
    model = new(network=network, denoising_steps=5, **settings)
    trainer = SCLTrainer(model, args, train_dataset=examples[:70], eval_dataset=examples[70:])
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


def hints_of(model):
    hints = []
    model.network.register_forward_pre_hook(lambda _, inputs: hints.append(inputs[1]))
    return hints


@pytest.mark.parametrize("guess_hints", [False, True])
def test_the_second_hint_is_the_models_own_set_only_with_guess_hints(guess_hints):
    """The label is one end of an edge, and the network is made to choose the other."""
    model, label = new(guess_hints=guess_hints).train(), np.array([1, 0])
    hints = hints_of(model)
    model.network.register_forward_hook(lambda _, inputs, logits: logits + torch.tensor([-50, 50]).repeat(2000))
    batch = collate([as_example(Graph.from_networkx(networkx.path_graph(2)), label)] * 2000)
    model(**batch, noise_keys=torch.arange(2000), loss_only=True)
    first, second = (hint.value[hint.t < 100].float().mean(0).tolist() for hint in hints)
    assert first == pytest.approx(label, abs=0.06)
    assert second == pytest.approx(1 - label if guess_hints else label, abs=0.06)


def test_a_saved_model_keeps_its_chains_hints_within_its_span(tmp_path):
    new(hint_span=[600, 400]).save_pretrained(tmp_path)
    model = SCLForIndependentSet.from_pretrained(tmp_path)
    hints = hints_of(model)
    model.solve(networkx.path_graph(5), 4, chains=1)
    assert [hint.t.item() for hint in hints] == [1000, 550, 500, 450]


@pytest.mark.parametrize("span", [[], [500], [400, 600], [500, 500], [1001, 0], [500, -1], [3, 2, 1]], ids=str)
def test_an_impossible_span_is_refused(span):
    with pytest.raises(InputError, match="hint_span must be two falling times"):
        IndependentSetConfig(hint_span=span)


def test_a_checkpoint_from_before_guess_hints_resumes_as_it_began(examples, tmp_path):
    def trained(name, checkpoint=None, **settings):
        args = tiny.arguments(tmp_path / name, max_steps=4, save_strategy="steps", save_steps=2)
        trainer = SCLTrainer(new(**settings), args, train_dataset=examples[:16])
        trainer.train(checkpoint)
        return trainer.model

    unbroken, path = trained("unbroken"), tmp_path / "unbroken/checkpoint-2/config.json"
    config = json.loads(path.read_text())
    del config["guess_hints"], config["hint_span"]
    path.write_text(json.dumps(config))
    resumed = trained("resumed", str(path.parent), guess_hints=True, hint_span=[600, 400])
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())
    assert resumed.config.hint_span == [1000, 0]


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
