//! The names and placements of a model's nodes.

use serigraph_graph::Origin;

use crate::Model;
use crate::node::origin;

impl Model {
    /// The name and the placement attributes of every node, in subgraphs and functions too.
    #[doc(hidden)]
    pub fn origins(&self) -> Vec<Origin> {
        let nodes = self.library.reachable(&self.nodes).into_iter();
        nodes.map(|node| origin(node, &Origin::default())).collect()
    }

    /// The operator of the first node that a graph calls `name`.
    #[doc(hidden)]
    pub fn operator_of(&self, name: &str) -> Option<&str> {
        let mut nodes = self.library.reachable(&self.nodes).into_iter();
        nodes.find(|node| *origin(node, &Origin::default()).name == *name).map(|it| &*it.op_type)
    }
}
