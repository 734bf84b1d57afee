"""Finding large independent sets of a graph (section 5.3 of the paper)."""

from scl_hf.tasks.mis.config import IndependentSetConfig
from scl_hf.tasks.mis.graph import Graph
from scl_hf.tasks.mis.model import SCLForIndependentSet
from scl_hf.tasks.mis.readers import read_graph
from scl_hf.training.registry import register_task

__all__ = ["Graph", "IndependentSetConfig", "SCLForIndependentSet", "read_graph"]

register_task("mis", "scl_hf.tasks.mis.task:IndependentSetTask")
