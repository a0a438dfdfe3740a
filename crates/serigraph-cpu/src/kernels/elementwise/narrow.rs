//! Conversions between `float32` and the 16-bit floats.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use serigraph_core::DType;

use crate::kernels::{Floats, Scheduler};

/// Rounds to `float16` or `bfloat16`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Narrow(pub(crate) Floats, pub(crate) DType);

impl Narrow {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (source, result) = (self.0.of(reads), bytemuck::cast_slice_mut::<_, u16>(result));
        scheduler.run_chunks(result, source.len(), source.len(), |range, out, _| match self.1 {
            DType::F16 => {
                bytemuck::cast_slice_mut::<_, f16>(out).convert_from_f32_slice(&source[range])
            }
            _ => bytemuck::cast_slice_mut::<_, bf16>(out).convert_from_f32_slice(&source[range]),
        });
    }
}

/// Fills `out` from the 16-bit floats of `source`, from element `first` on.
#[inline(always)]
pub(crate) fn widen(dtype: DType, source: &[u8], first: usize, out: &mut [f32]) {
    let bits = &bytemuck::cast_slice::<_, u16>(source)[first..][..out.len()];
    match dtype {
        DType::F16 => bytemuck::cast_slice::<_, f16>(bits).convert_to_f32_slice(out),
        _ => {
            out.iter_mut().zip(bits).for_each(|(out, &x)| *out = f32::from_bits(u32::from(x) << 16))
        }
    }
}
