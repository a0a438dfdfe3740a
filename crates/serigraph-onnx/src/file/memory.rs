//! What a parsed model takes of the heap.

use serigraph_graph::Origin;
use serigraph_graph::overhead::{RETURNED, allocation};

use crate::file::nodes::subgraphs;
use crate::file::proto::{NodeProto, TensorProto};

/// What parsing takes of the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParseMemory {
    /// The nodes, those of subgraphs and functions among them.
    pub nodes: usize,
    /// The bytes of its nodes, and of the files and numbers that are in memory, not mapped.
    pub held: usize,
    /// Those that were in memory only while it was parsed.
    pub passing: usize,
}

/// What an allocator takes for `list`.
fn block<T>(list: &Vec<T>) -> usize {
    allocation(list.capacity() * size_of::<T>())
}

fn list_bytes(tensor: &TensorProto) -> usize {
    4 * (tensor.float_data.len() + tensor.int32_data.len())
        + 8 * (tensor.double_data.len() + tensor.int64_data.len() + tensor.uint64_data.len())
}

impl ParseMemory {
    /// Counts a tensor of `bytes` that was made of the lists of `proto`, which then go.
    pub(crate) fn add_copy(&mut self, proto: &TensorProto, bytes: usize) {
        let lists = list_bytes(proto);
        *(if lists < RETURNED { &mut self.held } else { &mut self.passing }) += lists;
        self.held += bytes;
    }

    /// Counts `nodes` and their attributes, of which an imported graph has a copy.
    pub(crate) fn add_nodes(&mut self, nodes: &[NodeProto]) {
        self.nodes += nodes.len();
        // The list is made anew when its tensors are hoisted, and when it is sorted.
        self.passing += 2 * size_of_val(nodes);
        for node in nodes {
            let names = [&node.name, &node.op_type, &node.domain, &node.overload];
            let names = node.input.iter().chain(&node.output).chain(names);
            self.held += names.map(|name| allocation(name.capacity())).sum::<usize>();
            self.held += block(&node.input) + block(&node.output) + block(&node.attribute);
            // With its origin, and its entry among the constants or the steps.
            self.held += size_of_val(node) + size_of::<Origin>() + size_of::<[usize; 4]>();
        }
        for attribute in nodes.iter().flat_map(|node| &node.attribute) {
            let sparse = attribute.sparse_tensor.iter().flat_map(|s| [&s.values, &s.indices]);
            let tensors = sparse.flatten().chain(attribute.t.as_deref());
            let tensors = tensors.map(|t| size_of_val(t) + list_bytes(t) + t.raw_data.len());
            let numbers = size_of_val(&attribute.floats[..]) + size_of_val(&attribute.ints[..]);
            let texts = attribute.strings.iter().chain([&attribute.s]).map(block);
            self.held += 2 * (tensors.sum::<usize>() + allocation(numbers));
            self.held += texts.sum::<usize>() + block(&attribute.strings);
            self.held += allocation(attribute.name.len());
        }
        nodes.iter().flat_map(subgraphs).for_each(|graph| self.add_nodes(&graph.node));
    }
}
