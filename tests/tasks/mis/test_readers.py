import csv
import gzip
import io
import os
from pathlib import Path

import networkx
import pytest
import scipy.io
from hypothesis import given, reject
from hypothesis import strategies as st

from scl_hf.errors import InputError
from scl_hf.tasks.mis import read_graph
from scl_hf.tasks.mis.optima import read_optima


def matrix_market(network):
    scipy.io.mmwrite(file := io.BytesIO(), networkx.to_scipy_sparse_array(network), symmetry="symmetric")
    return file.getvalue().decode()


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


WRITERS = {
    "a.clq": lambda g: lines(["c by hand", f"p edge {len(g)} {g.size()}", *(f"e {u} {v}" for u, v in g.edges)]),
    "dimacs.txt": lambda g: lines([f"p col {len(g)}  {g.size()}\t", *(f"e {v} {u}" for u, v in g.edges)]),
    "a.graph": lambda g: lines(["% note", f"{len(g)} {g.size()}", *(" ".join(map(str, g[u])) for u in g)]),
    "weights.metis": lambda g: lines(
        [f"{len(g)} {g.size()} 11", *(" ".join(["7", *(f"{v} 9" for v in g[u])]) for u in g)]
    ),
    "a.mtx": matrix_market,
    "a.edgelist": lambda g: lines(networkx.generate_edgelist(g)),
    "a.csv": lambda g: lines(["My graph", "", "Weight;Source;Target", *(f"0,5;{u};{v}" for u, v in g.edges)]),
    "pandas.csv": lambda g: lines([",u,v", *(f"{n},{u},{v}" for n, (u, v) in enumerate(g.edges))]),
    "printed.edgelist": lambda g: lines(g.edges),
    "a.tsv": lambda g: lines(["# note", *(f"{u}\t{v}\t1.5" for u, v in g.edges)]),
}


@pytest.mark.parametrize("name", WRITERS)
@given(nodes=st.integers(2, 12), seed=st.integers(0, 999), windows=st.booleans(), packed=st.booleans())
def test_every_format_gives_the_edges_that_were_written(tmp_path_factory, name, nodes, seed, windows, packed):
    network = networkx.gnm_random_graph(nodes, 1 + seed % 20, seed)
    network = networkx.relabel_nodes(network, lambda node: node + 1)
    text = WRITERS[name](network)
    content = ("\ufeff" + text.replace("\n", "\r\n") if windows else text).encode()
    path = tmp_path_factory.mktemp("graph") / ((name.upper() if windows else name) + ".gz" * packed)
    path.write_bytes(gzip.compress(content) if packed else content)
    (u, v), *others = network.edges
    count, rest = len({node for edge in others for node in edge}), len(others)
    if name.endswith(("edgelist", "tsv")) and ({u, v} & {rest, rest / 2}) and max(u, v) >= count:
        reject()  # the first edge may also be a line of counts
    graph = read_graph(path)
    found = {frozenset(int(graph.names[end]) for end in edge) for edge in graph.edges()}
    assert found == set(map(frozenset, network.edges))
    if not name.endswith(("edgelist", "sv")):
        assert len(graph) == nodes


def test_names_stay_as_they_are_written(tmp_path):
    (tmp_path / "a.csv").write_text('from,to\n007,"Lee, Ann"\n7,007\nNew York,New York\n#a,7\n')
    graph = read_graph(tmp_path / "a.csv")
    assert (graph.names, graph.edges().tolist()) == (
        ["007", "Lee, Ann", "7", "New York", "#a"],
        [[0, 1], [0, 2], [2, 4]],
    )


@pytest.mark.parametrize(
    ("content", "edges"),
    [
        ("From,To\n%x,y\n# a note\nsep=;,y\n#z,%x\n", ["%x y", "sep=; y", "#z %x"]),
        ("0,1\n1,2\n2,0\n", ["0 1", "1 2", "2 0"]),
        ("0 1\n2 3\n4 5\n", ["0 1", "2 3", "4 5"]),
        ("source target\n5 2\n1 5\n2 3\n", ["5 2", "1 5", "2 3"]),
        ("from,to\na,A\nNA,A\n", ["a A", "NA A"]),
        ("i,j\n1,2\n2,3\n", ["1 2", "2 3"]),
        ("#9 9\n1 2 0,5\n2\t3 1,5\n", ["1 2", "2 3"]),
        ("# FromNodeId\tToNodeId\n1\t2\n2\t3\n", ["1 2", "2 3"]),
        ("Zo\u00eb,Al\nBo,Zoe\u0308\n", ["Zo\u00eb Al", "Bo Zo\u00eb"]),
    ],
)
def test_an_edge_list_gives_its_edges_and_no_others(tmp_path, content, edges):
    (tmp_path / "a.txt").write_text(content, encoding="utf-8")
    graph = read_graph(tmp_path / "a.txt")
    assert {frozenset(graph.names[end] for end in edge) for edge in graph.edges()} == {
        frozenset(edge.split()) for edge in edges
    }
    assert set(graph.names) == set(" ".join(edges).split())


def test_optima_are_read_from_a_table_as_a_spreadsheet_saves_it(tmp_path):
    (tmp_path / "path.txt").write_text("a b\nb c\n")
    (tmp_path / "best.csv").write_text("Known sets\nFile;Optimum;Problem\npath.txt;2,0;MIS\npath.txt; 2 ;Clique\n")
    found = [(len(each["neighbours"]) // 2, each["optimum"]) for each in read_optima(str(tmp_path / "best.csv"))]
    assert found == [(2, 2), (1, 2)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.clq", "p edge 3 2\ne 1 2\ne 2 4\n", "line 3: node 4 is outside"),
        ("a.clq", "p edge 3 2\ne 0 1\n", "line 2: node 0 is outside"),
        ("a.clq", "p edge 4 5\ne 1 2\n", "announces 5 edges"),
        ("a.clq", "p edge 99999999999 0\n", "from 1 to 10,000,000 nodes"),
        ("a.graph", "3 2\n2\n1 3\n\n", "only one of their nodes"),
        ("a.mtx", "%%MatrixMarket matrix array real general\n2 2\n0\n1\n1\n0\n", "dense"),
        ("a.txt", "1 2\n3\n", "line 2: an edge needs two nodes"),
        ("a.txt", "1 2\n2.0 3\n", "the nodes '2' and '2.0' look like one"),
        ("a.csv", "from,to\n1,1200\n1.2E+03,3\n", "the nodes '1200' and '1.2E.03' look like one"),
        ("a.csv", "from,to\nAnn,Bo\nBO,Cy\n", "the nodes 'Bo' and 'BO' look like one"),
        ("a.csv", "from,to\n1,2\n2,#N/A\n", "line 3: among numbers, '#N/A' is a missing value"),
        ("a.txt", "\n", "empty"),
        ("a.txt", "1 -> 2\n2 -> 3\n", "line 1: an edge needs two nodes and perhaps a weight, but this is '1 -> 2'"),
        ("a.txt", "3 2\n1 2 1\n2 3 1\n", "line 1: '3 2' may be a heading"),
        ("a.csv", "person1,person2\nAnn,Bo\nBo,Cy\n", "may be a heading"),
        ("a.csv", "edge,a,b\n0,10,11\n1,11,12\n", "line 1: .*Head the two columns"),
        ("a.txt", "5 2\n1 5\n2 3\n", "line 1: '5 2' may be a heading, counts or an edge"),
        ("a.txt", "3 2\n0 1\n1 0\n1 2\n2 1\n", "line 1: '3 2' may be a heading, counts or an edge"),
        ("a.csv", "0,1\n7,8\n8,9\n", "line 1: '0,1' may be a heading"),
        ("a.csv", "#red,blue\nblue,green\n", "line 1 may be a comment or an edge"),
        ("a.txt", "s u\nu v\nv t\n", "line 2 may be a header or an edge"),
        ("a.csv", "node1,node2\nnode2,node3\n", "line 1 may be a header or an edge"),
        ("a.csv", "source,target\na,\n", "line 2: an edge needs two nodes"),
        ("a.clq", "p edge 9000000 2\ne 1 2\ne 2 3\n", "more than 100,000 have no edge"),
        ("a.mtx", "9000000 9000000 1\n1 2\n", "more than 100,000 have no edge"),
        ("a.graph", "9000000 1\n2\n1\n", "more than 100,000 have no edge"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_graph(tmp_path / name)


@pytest.mark.skipif("SCL_DATA_DIR" not in os.environ, reason="needs the public graphs")
def test_the_public_graphs_have_their_published_sizes():
    table = Path(os.environ["SCL_DATA_DIR"], "graphs/optima.csv")
    for row, example in zip(csv.DictReader(table.read_text().splitlines()), read_optima(str(table)), strict=True):
        graph, nodes, edges = read_graph(table.parent / row["file"]), int(row["nodes"]), int(row["edges"])
        assert (len(graph), len(graph.edges())) == (nodes, edges), row["file"]
        assert len(example["neighbours"]) == (
            nodes * (nodes - 1) - 2 * edges if row["problem"] == "clique" else 2 * edges
        )
