"""For a whole graph: where its barriers are, which nodes write to which memory, and what others can get hold of."""

import bisect
from collections import defaultdict

from torch.fx import Graph, Node

from .effects import is_barrier, is_registered, written_by
from .nodes import reached
from .values import memory

# Stands for the memory of every graph input, and of every tensor that a barrier or a custom op touches. Any two of
# those may overlap in a later call.
_OUTSIDE = object()


class Hazards:
    """The hazards of one graph. They stay true while listed nodes are added, moved and erased."""

    def __init__(self, graph: Graph) -> None:
        self.graph, nodes = graph, list(graph.nodes)
        self._barriers = list(filter(is_barrier, nodes))
        foreign = [*self._barriers, *filter(is_registered, nodes)]
        self._keepers = {*foreign, graph.output_node()}
        given = [node for node in nodes if node.op in ("placeholder", "get_attr")]
        self._outside = memory(*given, *self._barriers, *(each for node in foreign for each in node.all_input_nodes))
        self._returned = memory(*graph.output_node().all_input_nodes)
        self._writers: dict[object, list[Node]] = defaultdict(list)
        for node in nodes:
            for each in self._memory(*written_by(node)):
                self._writers[each].append(node)

    def _memory(self, *nodes: Node) -> set[object]:
        return {_OUTSIDE if each in self._outside else each for each in memory(*nodes)}

    def stretch(self, node: Node) -> int:
        """Counts the barriers before the node. Nodes with one count are a stretch, out of which no work may move."""
        return bisect.bisect_left(self._barriers, node)

    def writers(self, *nodes: Node) -> list[Node]:
        """Returns the nodes, other than barriers, that write to the memory of these, through any view."""
        return [writer for each in self._memory(*nodes) for writer in self._writers.get(each, ())]

    def is_outside(self, node: Node) -> bool:
        """Whether its memory is a graph input's, or is touched by a barrier or a custom op."""
        return bool(memory(node) & self._outside)

    def escapes(self, node: Node) -> bool:
        """Whether code that we do not see can get at its memory, and so may write to it."""
        return self.is_outside(node) or bool(memory(node) & self._returned)

    def is_private(self, node: Node) -> bool:
        """Whether its values never change, and only the graph's understood nodes read them."""
        return not self.escapes(node) and not self.writers(node)

    def is_handed_over(self, node: Node) -> bool:
        """Whether the tensor itself is returned, or is given to a barrier or a custom op."""
        return not self._keepers.isdisjoint(node.users)

    def is_visible(self, node: Node) -> bool:
        """Whether the tensor, or a view of it, is handed over. Its gradient can then be asked for, or hooked."""
        views = reached([node], lambda view: (user for user in view.users if memory(user) & memory(node)))
        return any(map(self.is_handed_over, views))

    def erase(self, node: Node) -> None:
        for each in self._memory(*written_by(node)):
            self._writers[each] = [writer for writer in self._writers[each] if writer is not node]
        self.graph.erase_node(node)
