//! What a stored tensor's values show: a mask, or a table that a formula made.

use std::collections::HashSet;
use std::ops::Range;

use serigraph_core::{DType, Scalar};
use serigraph_graph::Weight;

use crate::Reason;
use crate::error::Refusal;
use crate::parameters::evidence::{Form, is_vector};

/// Values are read this many at a time, so that no budget notices.
const PIECE: usize = 4096;

/// A mask is this low, which is -10000 in `bfloat16`. If it holds just zeros besides, it need only
/// be low enough to hide what it is added to.
const DEEP_MASK: f64 = -9984.0;
const SHALLOW_MASK: f64 = -10.0;

/// A smaller matrix may look like anything by chance.
const LEAST_PATTERN: usize = 16;

/// The corner of a table that is searched for sines.
const POSITIONS: usize = 12;
const FEATURES: usize = 32;

/// A pair of axes, as the positions and the features of a table.
#[derive(Clone, Copy)]
struct Layout {
    positions: usize,
    features: usize,
    features_first: bool,
}

/// The first few different values of a tensor, and its lowest.
struct Summary {
    different: Vec<f64>,
    lowest: f64,
    zeros: usize,
}

impl Summary {
    /// The value beside zero, if it has just those two.
    fn beside_zero(&self) -> Option<f64> {
        match self.different[..] {
            [0.0, other] | [other, 0.0] => Some(other),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Values<'a>(pub(crate) &'a Weight);

impl Values<'_> {
    fn len(self) -> usize {
        self.0.info().elements()
    }

    pub(crate) fn bytes(self, range: Range<usize>) -> Result<Vec<u8>, Refusal> {
        let size = self.0.info().dtype().size();
        let mut bytes = vec![0; range.len() * size];
        let read = self.0.bytes().read_at(range.start * size, &mut bytes);
        read.map_err(|error| Refusal(format!("its data cannot be read: {error}")))?;
        Ok(bytes)
    }

    fn read(self, range: Range<usize>) -> Result<Vec<f64>, Refusal> {
        let (dtype, bytes) = (self.0.info().dtype(), self.bytes(range.clone())?);
        Ok((0..range.len()).map(|at| Scalar::read(dtype, &bytes, at).to_f64()).collect())
    }

    /// Whether `test` holds for each element. It reads no further than it must.
    pub(crate) fn all(self, mut test: impl FnMut(f64) -> bool) -> Result<bool, Refusal> {
        for start in (0..self.len()).step_by(PIECE) {
            if !self.read(start..self.len().min(start + PIECE))?.into_iter().all(&mut test) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Its summary, as far as `goes_on` lets it be read.
    fn summary(self, goes_on: impl Fn(&Summary) -> bool) -> Result<Summary, Refusal> {
        let mut summary = Summary { different: Vec::new(), lowest: f64::INFINITY, zeros: 0 };
        self.all(|x| {
            if summary.different.len() < 3 && !summary.different.contains(&x) {
                summary.different.push(x);
            }
            summary.lowest = summary.lowest.min(x);
            summary.zeros += usize::from(x == 0.0);
            goes_on(&summary)
        })?;
        Ok(summary)
    }

    /// How many different values it has, up to three.
    pub(crate) fn variety(self) -> Result<usize, Refusal> {
        Ok(self.summary(|summary| summary.different.len() < 3)?.different.len())
    }

    /// Whether it holds what no gradient could have made.
    pub(crate) fn is_out_of_range(self) -> Result<bool, Refusal> {
        // The end of float16's range, or else where a square no longer fits float32.
        let limit = match self.0.info().dtype() {
            DType::F16 => 65504.0,
            _ => f64::from(f32::MAX).sqrt(),
        };
        Ok(!self.all(|x| x.abs() < limit)?)
    }

    fn long_axes(self) -> Vec<usize> {
        self.0.info().shape().iter().copied().filter(|&len| len > 1).collect()
    }

    fn is_identity(self) -> Result<bool, Refusal> {
        let [side, _] = self.long_axes()[..] else { return Ok(false) };
        let mut places = 0..;
        Ok(side * side == self.len()
            && self
                .all(|x| places.next().is_some_and(|at| x == f64::from(at % (side + 1) == 0)))?)
    }

    /// The first `features` of a table at one position.
    fn row(self, layout: Layout, position: usize, features: usize) -> Result<Vec<f64>, Refusal> {
        if !layout.features_first {
            let start = position * layout.features;
            return self.read(start..start + features);
        }
        let places = (0..features).map(|feature| feature * layout.positions + position);
        places.map(|at| Ok(self.read(at..at + 1)?[0])).collect()
    }

    /// How far a formula's value may have been rounded, as a share of the largest.
    fn rounding(self) -> f64 {
        if self.0.info().dtype() == DType::BF16 { 2e-2 } else { 3e-3 }
    }

    /// Whether each feature is a wave over the positions, of `several` frequencies or else of any. A
    /// wave's neighbours add up to a fixed multiple of it. A row of zeros, as for padding, is passed
    /// over.
    fn has_waves(self, layout: Layout, several: bool) -> Result<bool, Refusal> {
        let features = layout.features.min(FEATURES);
        let rows = (0..layout.positions.min(POSITIONS)).map(|at| self.row(layout, at, features));
        let rows = rows.collect::<Result<Vec<_>, _>>()?;
        let is_whole = |three: &&[Vec<f64>]| three.iter().all(|row| row.iter().any(|&x| x != 0.0));
        let triples = Vec::from_iter(rows.windows(3).filter(is_whole));
        if triples.len().saturating_sub(1) * features < 4 {
            return Ok(false);
        }
        let (mut least, mut most) = (f64::INFINITY, f64::NEG_INFINITY);
        for at in 0..features {
            let pairs = || triples.iter().map(|three| (three[1][at], three[0][at] + three[2][at]));
            let energy: f64 = pairs().map(|(own, _)| own * own).sum();
            let multiple =
                pairs().map(|(own, sides)| own * sides).sum::<f64>() / energy.max(1e-300);
            let slack =
                self.rounding() * rows.iter().fold(0.0, |size, row| row[at].abs().max(size));
            if multiple.abs() > 2.0 + 2.0 * self.rounding()
                || !pairs().all(|(own, sides)| (sides - multiple * own).abs() <= slack)
            {
                return Ok(false);
            }
            if energy > 0.0 {
                (least, most) = (least.min(multiple), most.max(multiple));
            }
        }
        // A straight line has the multiple 2.
        Ok(if several { most } else { 2.0 } - least > 2.0 * self.rounding())
    }

    /// Whether each position holds pairs of a sine and its cosine, whose squares add up to 1.
    fn has_unit_pairs(self, layout: Layout) -> Result<bool, Refusal> {
        let (pairs, mut found) = (layout.features as f64 / 2.0, 0);
        if !(4..=PIECE).contains(&layout.features) {
            return Ok(false);
        }
        for position in 0..layout.positions.min(POSITIONS) {
            let row = self.row(layout, position, layout.features)?;
            let energy: f64 = row.iter().map(|x| x * x).sum();
            let fits = (energy / pairs - 1.0).abs() < self.rounding() / 3.0;
            if row.iter().any(|x| x.abs() > 1.0) || energy != 0.0 && !fits {
                return Ok(false);
            }
            found += usize::from(fits);
        }
        Ok(found > 1)
    }

    fn has_sines(self, forms: &[Form]) -> Result<bool, Refusal> {
        let (several, in_pairs) =
            (!forms.contains(&Form::Embedding), !forms.contains(&Form::Matrix));
        let [first, .., last] = self.long_axes()[..] else { return Ok(false) };
        for (features, features_first) in [(last, false), (first, true)] {
            let layout = Layout { positions: self.len() / features, features, features_first };
            if self.has_waves(layout, several)? || in_pairs && self.has_unit_pairs(layout)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether its lines mostly rise evenly, as coordinates and distances do.
    fn has_ramps(self) -> Result<bool, Refusal> {
        let [_, .., line] = self.long_axes()[..] else { return Ok(false) };
        let values = self.read(0..self.len().min(PIECE))?;
        let triples = values.chunks(line).flat_map(|line| line.windows(3));
        let (mut even, mut all) = (0, 0);
        for three in triples.filter(|three| three.iter().any(|&x| x != 0.0)) {
            let (before, after) = (three[1] - three[0], three[2] - three[1]);
            even += usize::from((after - before).abs() <= self.rounding() * before.abs());
            all += 1;
        }
        Ok(all >= 4 && 3 * even >= 2 * all)
    }

    /// Whether most of its first values come more than once.
    fn repeats(self) -> Result<bool, Refusal> {
        let values = self.read(0..self.len().min(256))?;
        let different = HashSet::<_>::from_iter(values.iter().map(|x| x.to_bits())).len();
        Ok(values.len() >= LEAST_PATTERN && 4 * different <= values.len())
    }

    /// Whether its first filters are not flat, and read the same backwards but for their signs, as
    /// a blur or an edge detector does. Learning keeps no such symmetry.
    fn has_mirrored_filters(self) -> Result<bool, Refusal> {
        let taps: usize = self.0.info().shape().iter().skip(2).product();
        if !(3..=PIECE).contains(&taps) {
            return Ok(false);
        }
        let values = self.read(0..self.len().min(PIECE / taps * taps))?;
        let is_mirrored =
            |own: &[f64]| own.iter().zip(own.iter().rev()).all(|(a, b)| a.abs() == b.abs());
        // A single tap among zeros is the start of a layer that begins as the identity.
        let is_shaped = |own: &[f64]| {
            own.iter().filter(|&&x| x != 0.0).count() > 1 && own.iter().any(|&x| x != own[0])
        };
        Ok(values.chunks(taps).all(is_mirrored) && values.chunks(taps).any(is_shaped))
    }

    /// Why it is a constant, although the graph takes it as parameters of these `forms`.
    pub(crate) fn constant(self, forms: &[Form]) -> Result<Option<Reason>, Refusal> {
        use Form::*;
        let is = |wanted: &[Form]| forms.iter().any(|form| wanted.contains(form));
        let (is_operand, is_vector) =
            (is(&[Bias, Scale, Embedding, Token]), is_vector(self.0.info()));
        // A trained matrix shows a third value and a negative one at once.
        let summary =
            self.summary(|own| is_operand || own.different.len() < 3 || own.lowest >= 0.0)?;
        if let [only] = summary.different[..] {
            let keeps_all = only == 1.0 && is(&[Factor]) && !is_vector;
            return Ok(keeps_all
                .then_some(Reason::Mask)
                .or(is(&[Token]).then_some(Reason::Unproven)));
        }
        let is_pattern = is(&[Matrix, LeftMatrix, Table]) && self.len() >= LEAST_PATTERN;
        // A product by the identity has no use but as a start.
        if is_pattern && !is(&[Table, Factor]) && self.is_identity()? {
            return Ok(None);
        }
        let is_mask = match summary.beside_zero() {
            Some(other) if other <= SHALLOW_MASK => is_operand || !is_vector,
            Some(1.0) => is_pattern || is(&[Scale, Factor, Embedding, Token]),
            Some(_) => self.len() >= 4 && is(&[Scale, Factor, Embedding, Token]),
            None => {
                is_operand
                    && summary.lowest <= DEEP_MASK
                    && summary.lowest.fract() == 0.0
                    && !self.all(|x| x.abs() > -DEEP_MASK / 100.0)?
            }
        };
        let is_sparse_bank = is_pattern && summary.lowest == 0.0 && 2 * summary.zeros >= self.len();
        if is_mask {
            return Ok(Some(Reason::Mask));
        }
        let is_formula = is_sparse_bank
            || self.has_sines(forms)?
            || is(&[Matrix]) && self.has_mirrored_filters()?
            || is(&[Embedding, Token]) && self.has_ramps()?
            || is(&[LeftMatrix]) && self.repeats()?;
        Ok(is_formula.then_some(Reason::Formula))
    }
}
