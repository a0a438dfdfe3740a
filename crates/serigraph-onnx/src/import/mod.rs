//! Specialises a model for its inputs, node by node.

mod cursor;
mod fold;
mod importer;
mod open;
mod segment;
mod sources;
mod work;

use serigraph_core::{TensorId, TensorInfo, TensorView};
use serigraph_graph::Graph;

pub use self::cursor::{Cursor, Position, SlotKind};
use self::importer::Importer;
pub use self::segment::{Pending, Pick, Rest, Segment};
use crate::node::context::Dropout;
use crate::{Model, OnnxError, TensorSpec, ops};

/// What is known of one input at import.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Given<'a> {
    /// Its type and shape.
    Shape(TensorInfo),
    /// Its values too. They are read only if they decide a shape.
    Values(TensorView<'a>),
}

impl Given<'_> {
    /// The input's type and shape.
    pub fn info(&self) -> &TensorInfo {
        match self {
            Self::Shape(info) => info,
            Self::Values(view) => view.info(),
        }
    }
}

/// A model specialised for its inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Imported {
    /// The graph. It has the model's inputs and outputs, in the model's order.
    pub graph: Graph,
    /// The positions of the inputs whose values decided a shape. The graph holds only for those
    /// values.
    pub shape_inputs: Vec<usize>,
    /// Likewise, the weights.
    pub shape_weights: Vec<TensorId>,
}

impl From<Graph> for Imported {
    /// For a graph that holds for any values.
    fn from(graph: Graph) -> Self {
        Self { graph, shape_inputs: Vec::new(), shape_weights: Vec::new() }
    }
}

impl Model {
    /// Imports the model for `inputs`, given in the order of [`inputs`](Self::inputs), as one graph.
    /// Its loops are unrolled, and it is refused if a size depends on data. A session has neither limit.
    pub fn import(&self, inputs: &[Given<'_>]) -> Result<Imported, OnnxError> {
        self.import_with(inputs, Dropout::AsExported)
    }

    /// As [`import`](Self::import), with dropout turned on or off.
    pub fn import_with(
        &self,
        inputs: &[Given<'_>],
        dropout: Dropout,
    ) -> Result<Imported, OnnxError> {
        self.reading(|| self.specialize(inputs, &[], dropout, usize::MAX))
    }

    /// As [`import`](Self::import), where `inputs` goes on with one for each of `further`: some of
    /// the [optional inputs](Self::optional_inputs), or the [random ones](Self::random_inputs).
    pub fn import_further(
        &self,
        inputs: &[Given<'_>],
        further: &[TensorSpec],
    ) -> Result<Imported, OnnxError> {
        self.import_within(inputs, further, usize::MAX)
    }

    /// The same, but it gives up once it has made `most_nodes` primitives.
    #[doc(hidden)]
    pub fn import_within(
        &self,
        inputs: &[Given<'_>],
        further: &[TensorSpec],
        most_nodes: usize,
    ) -> Result<Imported, OnnxError> {
        self.reading(|| self.specialize(inputs, further, Dropout::AsExported, most_nodes))
    }

    /// If the model can draw random numbers, two `float64` scalars that are whole numbers: where the
    /// draws of the nodes without a `seed` start, and where those of the others do. An import that
    /// is not given them starts at 0.
    pub fn random_inputs(&self) -> Vec<TensorSpec> {
        ops::random_inputs(&self.library.reachable(&self.nodes))
    }

    fn specialize(
        &self,
        inputs: &[Given<'_>],
        further: &[TensorSpec],
        dropout: Dropout,
        most_nodes: usize,
    ) -> Result<Imported, OnnxError> {
        let mut importer = Importer::new(self, inputs, dropout, None)?;
        importer.most_nodes = importer.most_nodes.min(most_nodes);
        importer.declare(further)?;
        for &position in &self.resolved().steps {
            let origin = self.resolved().origins[position as usize].clone();
            importer.visit(&self.nodes[position as usize], origin, None)?;
        }
        importer.into_whole()
    }
}
