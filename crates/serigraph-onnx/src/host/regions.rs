//! Boxes in images: keeps the best of those that overlap, and samples what lies in each.

use std::ops::Range;

use serigraph_core::{DType, Tensor, TensorInfo, TensorView};

use super::{Allocator, HostError};

/// The low and the high side on each axis, and the area.
type Rectangle = ([[f32; 2]; 2], f32);

fn rectangle([a, b, c, d]: [f32; 4], centered: bool) -> Rectangle {
    let sides = [[a, c], [b, d]].map(|[first, second]| match centered {
        true => [first - second / 2.0, first + second / 2.0],
        false => [first.min(second), first.max(second)],
    });
    (sides, sides.iter().map(|[low, high]| high - low).product())
}

/// Whether their intersection is over `limit` of their union.
fn overlap((a, a_area): &Rectangle, (b, b_area): &Rectangle, limit: f32) -> bool {
    let shared = |axis: usize| a[axis][1].min(b[axis][1]) - a[axis][0].max(b[axis][0]);
    let (height, width) = (shared(0), shared(1));
    let common = height * width;
    height > 0.0 && width > 0.0 && common / (a_area + b_area - common) > limit
}

pub(super) fn suppress(
    x: &[TensorView<'_>],
    centered: bool,
    room: &mut Allocator<'_>,
) -> Result<Tensor, HostError> {
    let (boxes, scores) = (x[0].as_slice::<f32>()?.as_chunks().0, x[1].as_slice::<f32>()?);
    let (classes, count) = (x[1].info().shape()[1], x[1].info().shape()[2]);
    let most = x[2].as_slice::<i64>()?[0].clamp(0, count as i64) as usize;
    let limit = x[3].as_slice::<f32>()?[0];
    let least = x.get(4).map(|least| least.as_slice::<f32>().map(|all| all[0])).transpose()?;
    if !(0.0..=1.0).contains(&limit) {
        return Err(HostError::Invalid(format!("its `iou_threshold` is {limit}, not from 0 to 1")));
    }
    let (mut order, mut kept) = (room.list(count, 0)?, room.list(most, Rectangle::default())?);
    let mut chosen = Vec::new();
    for (line, scores) in scores.chunks(count.max(1)).enumerate() {
        let (image, class) = (line / classes, line % classes);
        order.clear();
        order.extend((0..count).filter(|&at| least.is_none_or(|least| scores[at] > least)));
        // Adding zero makes the two zeros one.
        order.sort_unstable_by(|&a, &b| {
            (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)).then(a.cmp(&b))
        });
        kept.clear();
        for &at in &order {
            if kept.len() == most {
                break;
            }
            let own = rectangle(boxes[image * count + at], centered);
            if kept.iter().any(|other| overlap(&own, other, limit)) {
                continue;
            }
            let more = if chosen.len() == chosen.capacity() { chosen.len().max(3 * 64) } else { 0 };
            room.take(2 * more * size_of::<i64>())?;
            chosen.reserve_exact(more);
            chosen.extend([image, class, at].map(|index| index as i64));
            kept.push(own);
        }
    }
    chosen.shrink_to_fit();
    Ok(Tensor::new([chosen.len() / 3, 3], chosen)?)
}

/// The attributes of `RoiAlign`.
#[derive(Clone, Debug)]
pub struct Regions {
    pub(crate) bins: [usize; 2],
    /// The samples along each side of a bin. With none, there is about one for each pixel.
    pub(crate) samples: usize,
    pub(crate) scale: f32,
    pub(crate) is_shifted: bool,
    pub(crate) averages: bool,
}

/// The samples of one box along one axis of `len` pixels.
#[derive(Clone, Copy)]
struct Side {
    start: f32,
    bin: f32,
    samples: usize,
    len: usize,
}

impl Side {
    /// The samples of a bin that may lie in the image. A box can be far larger than that.
    fn near(self, bin: usize) -> Range<usize> {
        if self.bin.is_nan() || self.bin <= 0.0 {
            return 0..self.samples;
        }
        let first = f64::from(self.start) + bin as f64 * f64::from(self.bin);
        let sample = |place: f64| (place - first) / f64::from(self.bin) * self.samples as f64;
        let [low, high] = [sample(-1.0) - 2.0, sample(self.len as f64) + 2.0];
        (low as usize).min(self.samples)..(high as usize).min(self.samples)
    }

    /// The two pixels beside a sample, and their weights, unless it lies outside.
    fn taps(self, bin: usize, sample: usize) -> Option<[(usize, f32); 2]> {
        let within = (sample as f32 + 0.5) * self.bin / self.samples as f32;
        let place = self.start + bin as f32 * self.bin + within;
        let (clamped, last) = (place.clamp(0.0, self.len as f32 - 1.0), self.len - 1);
        let (low, rest) = ((clamped as usize).min(last), clamped.fract());
        (-1.0..=self.len as f32)
            .contains(&place)
            .then_some([(low, 1.0 - rest), (last.min(low + 1), rest)])
    }
}

impl Regions {
    fn side(&self, ends: [f32; 2], bins: usize, len: usize) -> Side {
        let [start, end] =
            ends.map(|end| end * self.scale - if self.is_shifted { 0.5 } else { 0.0 });
        let bin = if self.is_shifted { end - start } else { (end - start).max(1.0) } / bins as f32;
        let samples = if self.samples > 0 { self.samples } else { bin.ceil() as usize };
        Side { start, bin, samples, len }
    }

    pub(super) fn align(
        &self,
        x: &[TensorView<'_>],
        room: &mut Allocator<'_>,
    ) -> Result<Tensor, HostError> {
        let &[rows, height, width, channels] = x[0].info().shape() else { unreachable!("checked") };
        let (images, boxes) = (x[0].as_slice::<f32>()?, x[1].as_slice::<f32>()?.as_chunks().0);
        let info =
            TensorInfo::new(DType::F32, [boxes.len(), self.bins[0], self.bins[1], channels])?;
        let mut pooled = room.list(info.elements(), 0.0)?;
        let mut bins = pooled.chunks_mut(channels.max(1));
        for (&[left, top, right, bottom], &row) in boxes.iter().zip(x[2].as_slice::<i64>()?) {
            let Some(row) = usize::try_from(row).ok().filter(|&row| row < rows) else {
                return Err(HostError::Invalid(format!("a box is in image {row} of {rows}")));
            };
            let image = &images[row * height * width * channels..];
            let sides = [
                self.side([top, bottom], self.bins[0], height),
                self.side([left, right], self.bins[1], width),
            ];
            for (bin, result) in (0..self.bins[0] * self.bins[1]).zip(&mut bins) {
                self.pool(image, sides, [bin / self.bins[1], bin % self.bins[1]], result, room)?;
            }
        }
        Ok(Tensor::new(info.shape(), pooled)?)
    }

    /// A sample outside the image is zero.
    fn pool(
        &self,
        image: &[f32],
        [down, across]: [Side; 2],
        bin: [usize; 2],
        result: &mut [f32],
        room: &mut Allocator<'_>,
    ) -> Result<(), HostError> {
        let (all, mut inside) = (down.samples.saturating_mul(across.samples), 0);
        result.fill(if self.averages { 0.0 } else { f32::NEG_INFINITY });
        for ys in down.near(bin[0]).filter_map(|sample| down.taps(bin[0], sample)) {
            room.take(0)?;
            for xs in across.near(bin[1]).filter_map(|sample| across.taps(bin[1], sample)) {
                inside += 1;
                for ((y, high), (x, wide)) in ys.into_iter().flat_map(|y| xs.map(|x| (y, x))) {
                    let (pixel, weight) =
                        (&image[(y * across.len + x) * result.len()..], high * wide);
                    let pairs = result.iter_mut().zip(pixel);
                    match self.averages {
                        true => pairs.for_each(|(sum, value)| *sum += weight * value),
                        false => pairs.for_each(|(most, value)| *most = most.max(weight * value)),
                    }
                }
            }
        }
        if self.averages {
            result.iter_mut().for_each(|sum| *sum /= all.max(1) as f32);
        } else if inside < all.max(1) {
            result.iter_mut().for_each(|most| *most = most.max(0.0));
        }
        Ok(())
    }
}
