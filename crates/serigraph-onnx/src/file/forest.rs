//! Turns the attributes of the three operators of trees into the tables of `Op::TreeEnsemble`.

use foldhash::HashMap;
use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_graph::forms::outcome::{EQUAL, GREATER, LESS, UNORDERED};

use crate::error::{Refusal, refuse};
use crate::file::nodes::attribute;
use crate::file::proto::{AttributeProto, NodeProto};
use crate::file::tensor;
use crate::limits::{LARGEST_SETTING, MOST_VOTES};

/// Each mode of a branch, in the order of their numbers, and the outcomes for which it holds.
const MODES: [(&str, i32); 7] = [
    ("BRANCH_LEQ", LESS | EQUAL),
    ("BRANCH_LT", LESS),
    ("BRANCH_GTE", GREATER | EQUAL),
    ("BRANCH_GT", GREATER),
    ("BRANCH_EQ", EQUAL),
    ("BRANCH_NEQ", LESS | GREATER | UNORDERED),
    ("BRANCH_MEMBER", EQUAL),
];
const MEMBER: usize = 6;

/// A node `n < 0` is leaf `!n`.
#[derive(Default)]
struct Forest {
    branches: Vec<[i32; 4]>,
    thresholds: Vec<f64>,
    roots: Vec<i32>,
    leaves: usize,
    votes: Vec<Vote>,
}

struct Vote {
    leaf: usize,
    target: i64,
    weight: f64,
}

/// The attributes of one node.
struct Lists<'a>(&'a NodeProto);

impl<'a> Lists<'a> {
    fn ints(&self, name: &str) -> &'a [i64] {
        attribute(self.0, name).map_or(&[], |it| &it.ints)
    }

    /// A list of floats or a tensor, under `name` or with `_as_tensor` after it.
    fn numbers(&self, name: &str) -> Result<Vec<f64>, Refusal> {
        let given = attribute(self.0, &format!("{name}_as_tensor")).or(attribute(self.0, name));
        Ok(match given {
            Some(AttributeProto { t: Some(proto), .. }) => {
                tensor::inline(proto)?.scalars().map(Scalar::to_f64).collect()
            }
            given => given.iter().flat_map(|it| &it.floats).map(|&x| x.into()).collect(),
        })
    }

    fn branch(&self, at: usize, mode: usize, next: [i32; 2]) -> Result<[i32; 4], Refusal> {
        let Ok(feature @ 0..) = i32::try_from(self.ints("nodes_featureids")[at]) else {
            refuse!("one of its `nodes_featureids` is out of range");
        };
        let tracks =
            self.ints("nodes_missing_value_tracks_true").get(at).is_some_and(|&it| it != 0);
        Ok([feature, MODES[mode].1 | if tracks { UNORDERED } else { 0 }, next[0], next[1]])
    }

    /// Refuses lists that do not have `len` entries.
    fn check(&self, len: usize, names: &[&str], others: &[usize]) -> Result<(), Refusal> {
        let mut lens = names.iter().map(|name| self.ints(name).len()).chain(others.iter().copied());
        if lens.any(|own| own != len) || len > LARGEST_SETTING {
            refuse!("its `{}` and the lists that go with them differ in length", names[0]);
        }
        Ok(())
    }

    /// `TreeEnsembleClassifier` and `TreeEnsembleRegressor`, whose votes are under `prefix`.
    fn by_ids(&self, prefix: &str) -> Result<Forest, Refusal> {
        let names = [
            "nodes_treeids",
            "nodes_nodeids",
            "nodes_truenodeids",
            "nodes_falsenodeids",
            "nodes_featureids",
        ];
        let [trees, ids, trues, falses, _] = names.map(|name| self.ints(name));
        let modes = attribute(self.0, "nodes_modes").map_or(&[][..], |it| &it.strings);
        let (thresholds, mut forest) = (self.numbers("nodes_values")?, Forest::default());
        self.check(modes.len(), &names, &[thresholds.len()])?;
        let (mut nodes, mut roots) = (HashMap::default(), HashMap::default());
        for (at, mode) in modes.iter().enumerate() {
            let is_leaf = mode == b"LEAF";
            let node = if is_leaf { !forest.leaves as i32 } else { (at - forest.leaves) as i32 };
            forest.leaves += usize::from(is_leaf);
            if nodes.insert([trees[at], ids[at]], node).is_some() {
                refuse!("its tree {} has two nodes {}", trees[at], ids[at]);
            }
            roots.entry(trees[at]).or_insert_with(|| forest.roots.push(node));
        }
        let find = |tree: i64, id: i64| match nodes.get(&[tree, id]) {
            Some(&node) => Ok(node),
            None => refuse!("its tree {tree} has no node {id}"),
        };
        for (at, mode) in modes.iter().enumerate().filter(|(_, mode)| *mode != b"LEAF") {
            let Some(mode) = MODES[..MEMBER].iter().position(|known| known.0.as_bytes() == mode)
            else {
                refuse!("`{}` is not a mode of a node", mode.escape_ascii());
            };
            let next = [find(trees[at], trues[at])?, find(trees[at], falses[at])?];
            forest.branches.push(self.branch(at, mode, next)?);
            forest.thresholds.push(thresholds[at]);
        }
        let names = ["ids", "treeids", "nodeids"].map(|name| format!("{prefix}_{name}"));
        let (names, weights) =
            (names.each_ref().map(String::as_str), self.numbers(&format!("{prefix}_weights"))?);
        self.check(weights.len(), &names, &[])?;
        let [targets, trees, ids] = names.map(|name| self.ints(name));
        for (at, weight) in weights.into_iter().enumerate() {
            // Some converters give a branch votes, which nothing reads.
            let leaf = usize::try_from(!find(trees[at], ids[at])?);
            forest.votes.extend(leaf.map(|leaf| Vote { leaf, target: targets[at], weight }));
        }
        Ok(forest)
    }

    /// `TreeEnsemble`. A test for a set becomes one for each member.
    fn by_positions(&self) -> Result<Forest, Refusal> {
        let names = [
            "nodes_truenodeids",
            "nodes_trueleafs",
            "nodes_falsenodeids",
            "nodes_falseleafs",
            "nodes_featureids",
        ];
        let [trues, true_leaves, falses, false_leaves, _] = names.map(|name| self.ints(name));
        let (modes, thresholds) = (self.numbers("nodes_modes")?, self.numbers("nodes_splits")?);
        let (weights, members) =
            (self.numbers("leaf_weights")?, self.numbers("membership_values")?);
        self.check(modes.len(), &names, &[thresholds.len()])?;
        self.check(weights.len(), &["leaf_targetids"], &[])?;
        let node = |id: i64, is_leaf: i64| match (is_leaf != 0, usize::try_from(id)) {
            (true, Ok(leaf)) if leaf < weights.len() => Ok(!leaf as i32),
            (false, Ok(branch)) if branch < modes.len() => Ok(branch as i32),
            _ => refuse!("it has no node {id}"),
        };
        let votes = (0..).zip(self.ints("leaf_targetids")).zip(&weights);
        let mut forest = Forest {
            branches: vec![[0; 4]; modes.len()],
            thresholds,
            roots: self
                .ints("tree_roots")
                .iter()
                .map(|&id| node(id, 0))
                .collect::<Result<_, _>>()?,
            leaves: weights.len(),
            votes: votes.map(|((leaf, &target), &weight)| Vote { leaf, target, weight }).collect(),
        };
        let mut sets = members.split(|member| member.is_nan());
        for (at, &mode) in modes.iter().enumerate() {
            let mode @ ..=MEMBER = mode as usize else { refuse!("{mode} is not a mode of a node") };
            let next = [node(trues[at], true_leaves[at])?, node(falses[at], false_leaves[at])?];
            let mut branch = self.branch(at, mode, next)?;
            if mode == MEMBER {
                let Some(set) = sets.next() else { refuse!("it has too few `membership_values`") };
                forest.thresholds[at] = set.first().copied().unwrap_or(f64::NAN);
                for &member in set.iter().skip(1) {
                    forest.branches.push(branch);
                    forest.thresholds.push(member);
                    branch[3] = forest.branches.len() as i32 - 1;
                }
            }
            forest.branches[at] = branch;
        }
        Ok(forest)
    }
}

impl Forest {
    /// The most branches on a way from a root to a leaf.
    fn depth(&self) -> Result<usize, Refusal> {
        const OPEN: usize = usize::MAX;
        let (mut depths, mut path) = (vec![None; self.branches.len()], Vec::new());
        let depth = |depths: &[Option<usize>], node: i32| {
            usize::try_from(node).map_or(Some(0), |at| depths[at])
        };
        for &root in &self.roots {
            path.extend(depth(&depths, root).is_none().then_some(root as usize));
            while let Some(&at) = path.last() {
                depths[at] = Some(OPEN);
                let [.., left, right] = self.branches[at];
                match [left, right].map(|node| depth(&depths, node)) {
                    [Some(OPEN), _] | [_, Some(OPEN)] => refuse!("one of its trees has a cycle"),
                    [None, _] => path.push(left as usize),
                    [_, None] => path.push(right as usize),
                    [Some(left), Some(right)] => {
                        depths[at] = path.pop().and(Some(1 + left.max(right)))
                    }
                }
            }
        }
        Ok(self.roots.iter().filter_map(|&root| depth(&depths, root)).max().unwrap_or(0))
    }

    /// The first target of each leaf, and its votes from there on. `none` is what changes no total.
    fn votes(&self, targets: usize, dtype: DType, none: f64) -> Result<[Tensor; 2], Refusal> {
        let mut spans = vec![[targets, 0]; self.leaves.max(1)];
        for &Vote { leaf, target, .. } in &self.votes {
            let Some(target) = usize::try_from(target).ok().filter(|&it| it < targets) else {
                refuse!("a leaf votes for {target}, but there are {targets} classes or targets");
            };
            spans[leaf] = [spans[leaf][0].min(target), spans[leaf][1].max(target + 1)];
        }
        let width = spans.iter().map(|[start, end]| end.saturating_sub(*start)).fold(1, usize::max);
        if spans.len().saturating_mul(width) > MOST_VOTES {
            refuse!("its leaves have over {MOST_VOTES} votes, which is Serigraph's limit");
        }
        let firsts = Vec::from_iter(spans.iter().map(|span| span[0].min(targets - width) as i32));
        let info = TensorInfo::new(dtype, [spans.len(), width])?;
        let mut votes = Tensor::from_fn(info, |_| Scalar::Float(none))?;
        for &Vote { leaf, target, weight } in &self.votes {
            let at = leaf * width + target as usize - firsts[leaf] as usize;
            let old = Scalar::read(dtype, votes.bytes(), at).to_f64();
            let new = if none < 0.0 {
                old.max(weight)
            } else if none > 0.0 {
                old.min(weight)
            } else {
                old + weight
            };
            Scalar::Float(new).write(dtype, votes.bytes_mut(), at);
        }
        Ok([Tensor::new([firsts.len()], firsts)?, votes])
    }
}

/// Replaces the trees in `node` by what its import needs to know of them, and gives their tables.
pub(super) fn take(node: &mut NodeProto) -> Result<Vec<(String, Tensor)>, Refusal> {
    let lists = Lists(node);
    let int = |name| attribute(node, name).map(|it| it.i);
    let classes = lists.ints("classlabels_int64s").len().max(lists.ints("classlabels_ints").len());
    let (mut forest, targets) = match &*node.op_type {
        "TreeEnsembleClassifier" => (lists.by_ids("class")?, Some(classes as i64)),
        "TreeEnsembleRegressor" => (lists.by_ids("target")?, int("n_targets")),
        "TreeEnsemble" => (lists.by_positions()?, int("n_targets")),
        _ => return Ok(Vec::new()),
    };
    let targets = targets.or(forest.votes.iter().map(|vote| vote.target.saturating_add(1)).max());
    let Ok(targets @ 1..=LARGEST_SETTING) = usize::try_from(targets.unwrap_or(0)) else {
        refuse!("it needs from 1 to {LARGEST_SETTING} classes or targets");
    };
    let none = match attribute(node, "aggregate_function").map(|it| (it.i, &it.s[..])) {
        Some((2, _) | (_, b"MIN")) => f64::INFINITY,
        Some((3, _) | (_, b"MAX")) => f64::NEG_INFINITY,
        _ => 0.0,
    };
    let has_tensors = node.attribute.iter().any(|attribute| attribute.t.is_some());
    let dtype = if has_tensors { DType::F64 } else { DType::F32 };
    let ([firsts, votes], depth) = (forest.votes(targets, dtype, none)?, forest.depth()?);
    let features = forest.branches.iter().map(|branch| i64::from(branch[0]) + 1).max();
    let sole = forest.votes.first().map(|vote| vote.target);
    let sole = sole.filter(|&target| forest.votes.iter().all(|vote| vote.target == target));
    let facts = [
        ("n_targets", targets as i64),
        ("depth", depth as i64),
        ("features", features.unwrap_or(1)),
        ("sole_target", sole.unwrap_or(-1)),
        ("votes_are_positive", forest.votes.iter().all(|vote| vote.weight >= 0.0).into()),
    ];
    let kept = ["classlabels", "base_values", "post_transform", "aggregate_function", "__"];
    node.attribute.retain(|it| kept.iter().any(|start| it.name.starts_with(start)));
    node.attribute
        .extend(facts.map(|(name, i)| AttributeProto { i, ..AttributeProto::named(name) }));
    if forest.branches.is_empty() {
        (forest.branches, forest.thresholds) = (vec![[0, 0, -1, -1]], vec![0.0]);
    }
    let (count, threshold) =
        (forest.branches.len(), |at: usize| Scalar::Float(forest.thresholds[at]));
    let tables = [
        ("thresholds", Tensor::from_fn(TensorInfo::new(dtype, [count])?, threshold)?),
        ("branches", Tensor::new([count, 4], forest.branches.into_flattened())?),
        ("roots", Tensor::new([forest.roots.len()], forest.roots)?),
        ("firsts", firsts),
        ("votes", votes),
    ];
    Ok(tables.into_iter().map(|(name, table)| (name.into(), table)).collect())
}
