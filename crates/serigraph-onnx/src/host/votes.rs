//! Turns the chances of pairs of classes into those of the classes, by the second method of Wu, Lin
//! and Weng (2004). It stops as early as LIBSVM does, since a model's answers are LIBSVM's.

use serigraph_core::{Tensor, TensorView};

use super::{Allocator, HostError};

const MOST_SWEEPS: usize = 100;

pub(super) fn couple(
    x: &TensorView<'_>,
    classes: usize,
    room: &mut Allocator<'_>,
) -> Result<Tensor, HostError> {
    let (rows, pairs) = (x.info().shape()[0], x.info().shape()[1]);
    let mut chances = room.list(rows.saturating_mul(classes), 1.0 / classes as f32)?;
    let (mut q, mut slopes) = (room.list(classes * classes, 0f32)?, room.list(classes, 0f32)?);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    for (wins, p) in x.as_slice::<f32>()?.chunks(pairs).zip(chances.chunks_mut(classes)) {
        room.take(0)?;
        q.fill(0.0);
        let each = (0..classes).flat_map(|i| (i + 1..classes).map(move |j| (i, j)));
        for ((i, j), win) in each.zip(wins) {
            q[i * classes + i] += (1.0 - win) * (1.0 - win);
            q[j * classes + j] += win * win;
            [q[i * classes + j], q[j * classes + i]] = [-win * (1.0 - win); 2];
        }
        for _ in 0..MOST_SWEEPS {
            slopes.iter_mut().zip(q.chunks(classes)).for_each(|(slope, row)| *slope = dot(row, p));
            let mut cost = dot(p, &slopes);
            if slopes.iter().all(|slope| (slope - cost).abs() < 0.005 / classes as f32) {
                break;
            }
            for (class, row) in q.chunks(classes).enumerate() {
                let step = (cost - slopes[class]) / row[class];
                let total = 1.0 + step;
                p[class] += step;
                cost = (cost + step * (step * row[class] + 2.0 * slopes[class])) / total / total;
                for ((slope, chance), entry) in slopes.iter_mut().zip(&mut *p).zip(row) {
                    (*slope, *chance) = ((*slope + step * entry) / total, *chance / total);
                }
            }
        }
    }
    Ok(Tensor::new([rows, classes], chances)?)
}
