"""Finding large independent sets of a graph (section 5.3 of the paper)."""

from scl_hf.mis.config import IndependentSetConfig
from scl_hf.mis.graph import Graph
from scl_hf.mis.model import SCLForIndependentSet
from scl_hf.mis.readers import read_graph
from scl_hf.training.registry import register_task

__all__ = ["Graph", "IndependentSetConfig", "SCLForIndependentSet", "read_graph"]

register_task("mis", "scl_hf.mis.task:IndependentSetTask")
