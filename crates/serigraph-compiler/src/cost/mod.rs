//! The one model of time. The search ranks runs and training steps by it, in operations, and a
//! report fills it with the seconds of each step.

use serigraph_graph::{Graph, Op};

/// The operations that a device does while its link to the host moves one byte.
pub(crate) const DEVICE_LINK: u64 = 1000;

/// The operations that a thread does in the time that it copies a byte from a file's cached pages.
pub(crate) const FILE_LINK: u64 = 16;

/// `n` threads on one micro-batch do the work of this power of `n`.
const TEAMWORK: f64 = 0.87;

/// Each doubling of a micro-batch away from its best size is this much slower, for the cache.
const CROWDING: f64 = 0.01;

/// How micro-batches follow each other through a replica.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// How many go through one after another. A part of one is a smaller one, or one that the
    /// threads of several lanes share.
    pub rounds: f64,
    /// Whether the devices work on different ones at once.
    pub pipelined: bool,
    /// The threads that share each.
    pub threads: f64,
}

impl Pace {
    /// The time of a batch, from the time that each device, with one thread, gives a micro-batch.
    /// The first goes through them all, and the rest follow at the pace of the slowest, or of all.
    pub fn time(self, devices: impl Iterator<Item = f64> + Clone) -> f64 {
        let latency: f64 = devices.clone().sum();
        let interval = if self.pipelined { devices.fold(0.0, f64::max) } else { latency };
        (latency + interval * (self.rounds - 1.0)) / self.threads.min(self.threads.powf(TEAMWORK))
    }
}

/// How much slower a micro-batch of `size` rows computes than one of the `best` size.
pub(crate) fn crowding(size: usize, best: usize) -> f64 {
    1.0 + CROWDING * (size.max(1) as f64 / best.max(1) as f64).log2().abs()
}

/// The work of the nodes that a graph's inputs feed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    pub(crate) nodes: u128,
    pub(crate) flops: u128,
    /// Those that they write.
    pub(crate) elements: u128,
    /// What its products and convolutions read of weights.
    pub(crate) weight_bytes: u128,
}

impl Work {
    pub(crate) fn of(graph: &Graph) -> Self {
        let (mut work, mut varies) = (Self::default(), vec![false; graph.value_count()]);
        for node in graph.nodes() {
            let own = matches!(node.op(), Op::Input { .. })
                || node.inputs().iter().any(|x| varies[x.index()]);
            node.results().for_each(|result| varies[result.index()] = own);
            if own && !node.op().is_view() {
                work.nodes += 1;
                work.flops += u128::from(graph.node_flops(node));
                work.elements += graph.info(node.result()).elements() as u128;
            }
            if let (Op::MatMul | Op::Conv { .. }, &[_, right]) = (node.op(), node.inputs())
                && !varies[right.index()]
            {
                work.weight_bytes += graph.info(right).bytes() as u128;
            }
            // An 8-bit product is so much quicker that a weight holds it up as a float one would.
            if let (Op::QuantizedMatMul(_) | Op::QuantizedConv { .. }, &[_, right, ..]) =
                (node.op(), node.inputs())
                && !varies[right.index()]
            {
                work.weight_bytes +=
                    graph.info(right).elements() as u128 * size_of::<f32>() as u128;
            }
            if let Op::BlockMatMul(blocks) = node.op() {
                let codes = graph.info(node.inputs()[1]).elements() * (8 / blocks.bits);
                work.weight_bytes += codes as u128 * size_of::<f32>() as u128;
            }
        }
        work
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pipeline_fills_and_then_keeps_the_pace_of_its_slowest_device() {
        let time = |pipelined, threads| {
            Pace { rounds: 5.0, pipelined, threads }.time([1.0, 3.0, 2.0].into_iter())
        };
        assert_eq!([time(true, 1.0), time(false, 1.0), time(false, 0.5)], [18.0, 30.0, 60.0]);
        assert!((15.1..17.0).contains(&time(false, 2.0)));
    }
}
