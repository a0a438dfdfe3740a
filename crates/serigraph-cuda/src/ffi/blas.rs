//! cuBLASLt, which multiplies matrices.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Arc, LazyLock};

use cudarc::cublaslt::sys::{
    self, cublasComputeType_t::*, cublasLtEpilogue_t::*, cublasLtMatmulDescAttributes_t::*,
    cublasLtMatmulPreferenceAttributes_t::*, cublasLtMatrixLayoutAttribute_t::*, cudaDataType_t::*,
};
use serigraph_core::DType;

use super::driver::{Address, Card, Owned, Stream, supports};
use super::{Library, Result, call, is_loadable};
use crate::step::{Matrix, Product};

const CUBLAS_LT: Library = Library {
    name: "cuBLASLt (libcublasLt)",
    fix: "install the CUDA toolkit or the package nvidia-cublas, and put its folder, and no older toolkit's, on LD_LIBRARY_PATH",
};

static USABLE: LazyLock<Result<u32>> = LazyLock::new(|| {
    // SAFETY: the function is there before it is called.
    let version =
        unsafe { is_loadable!(cublasLtGetVersion).then(|| sys::cublasLtGetVersion() as u32) };
    CUBLAS_LT.check(version.map(|version| (version / 10_000, version % 10_000 / 100)))
});

type Handle<H> = Owned<H, sys::cublasStatus_t>;

/// One of the library's ways to compute a product.
#[derive(Clone, Copy)]
pub(crate) struct Algorithm(sys::cublasLtMatmulAlgo_t);

pub(crate) struct Blas(Handle<sys::cublasLtHandle_t>);

/// A product over particular memory.
pub(crate) struct Multiplication<'a> {
    blas: &'a Blas,
    product: &'a Product,
    operation: Handle<sys::cublasLtMatmulDesc_t>,
    /// Those of A, B, C and D.
    layouts: [Handle<sys::cublasLtMatrixLayout_t>; 4],
    addresses: [Address; 4],
    workspace: Address,
    workspace_bytes: usize,
}

/// Sets an attribute to a value of the type that the library documents for it.
macro_rules! set {
    ($setter:ident, $object:expr, $attribute:expr, $value:expr) => {{
        let value = $value;
        // SAFETY: the object is alive, and the library copies the given number of bytes.
        unsafe {
            call!($setter(
                $object.handle,
                $attribute,
                (&raw const value).cast(),
                size_of_val(&value)
            ))
        }
    }};
}

impl Blas {
    pub(crate) fn new(card: &Arc<Card>) -> Result<Self> {
        supports(CUBLAS_LT.name, USABLE.clone()?)?;
        // SAFETY: it writes one handle.
        card.own(|blas| unsafe { call!(cublasLtCreate(blas)) }, sys::cublasLtDestroy).map(Self)
    }

    /// `reads` and `write` are the buffers of the product's step.
    pub(crate) fn describe<'a>(
        &'a self,
        product: &'a Product,
        reads: &[Address],
        write: Address,
        workspace: Address,
        workspace_bytes: usize,
    ) -> Result<Multiplication<'a>> {
        let Product { m, n, k, a, b, d, .. } = *product;
        let (compute, scale) = match product.dtype {
            DType::F64 => (CUBLAS_COMPUTE_64F, CUDA_R_64F),
            _ if product.tf32 => (CUBLAS_COMPUTE_32F_FAST_TF32, CUDA_R_32F),
            _ => (CUBLAS_COMPUTE_32F, CUDA_R_32F),
        };
        // SAFETY: it writes one handle.
        let create = |operation: &mut _| unsafe {
            call!(cublasLtMatmulDescCreate(operation, compute, scale))
        };
        let operation = self.0.card.own(create, sys::cublasLtMatmulDescDestroy)?;
        let epilogue =
            if product.bias { CUBLASLT_EPILOGUE_BIAS } else { CUBLASLT_EPILOGUE_DEFAULT };
        // CUBLAS_OP_N is 0, and CUBLAS_OP_T is 1.
        for (attribute, value) in [
            (CUBLASLT_MATMUL_DESC_TRANSA, u32::from(a.transposed)),
            (CUBLASLT_MATMUL_DESC_TRANSB, u32::from(b.transposed)),
            (CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32),
        ] {
            set!(cublasLtMatmulDescSetAttribute, operation, attribute, value)?;
        }
        if let Some(&bias) = reads.last().filter(|_| product.bias) {
            set!(
                cublasLtMatmulDescSetAttribute,
                operation,
                CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                bias
            )?;
        }
        let (c, c_buffer) = product.c.map_or((d, write), |c| (c, reads[2]));
        let layout = |matrix, rows, columns| self.layout(product, matrix, rows, columns);
        let start = |(matrix, buffer): (Matrix, Address)| {
            buffer + (matrix.start * product.dtype.size()) as Address
        };
        Ok(Multiplication {
            blas: self,
            product,
            operation,
            layouts: [layout(a, m, k)?, layout(b, k, n)?, layout(c, m, n)?, layout(d, m, n)?],
            addresses: [(a, reads[0]), (b, reads[1]), (c, c_buffer), (d, write)].map(start),
            workspace,
            workspace_bytes,
        })
    }

    /// The layout of a matrix that has `rows` and `columns` once `op` is applied.
    fn layout(
        &self,
        product: &Product,
        matrix: Matrix,
        rows: usize,
        columns: usize,
    ) -> Result<Handle<sys::cublasLtMatrixLayout_t>> {
        let element = match product.dtype {
            DType::F16 => CUDA_R_16F,
            DType::BF16 => CUDA_R_16BF,
            DType::F64 => CUDA_R_64F,
            _ => CUDA_R_32F,
        };
        let (rows, columns) = if matrix.transposed { (columns, rows) } else { (rows, columns) };
        // SAFETY: it writes one handle.
        let create = |layout: &mut _| unsafe {
            call!(cublasLtMatrixLayoutCreate(
                layout,
                element,
                rows as u64,
                columns as u64,
                matrix.leading as i64
            ))
        };
        let layout = self.0.card.own(create, sys::cublasLtMatrixLayoutDestroy)?;
        if product.batches > 1 {
            let (count, stride) = (product.batches as i32, matrix.batch_stride as i64);
            set!(
                cublasLtMatrixLayoutSetAttribute,
                layout,
                CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                count
            )?;
            set!(
                cublasLtMatrixLayoutSetAttribute,
                layout,
                CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                stride
            )?;
        }
        Ok(layout)
    }
}

impl Multiplication<'_> {
    /// Up to `count` algorithms, in the order of the library's estimates.
    pub(crate) fn algorithms(&self, count: usize) -> Result<Vec<Algorithm>> {
        let card = &self.blas.0.card;
        // SAFETY: it writes one handle.
        let create = |wishes: &mut _| unsafe { call!(cublasLtMatmulPreferenceCreate(wishes)) };
        let wishes = card.own(create, sys::cublasLtMatmulPreferenceDestroy)?;
        let workspace = self.workspace_bytes as u64;
        set!(
            cublasLtMatmulPreferenceSetAttribute,
            wishes,
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            workspace
        )?;
        // Where the depth is split, a narrow result must not be the running sum.
        let schemes = match self.product.dtype.size() {
            2 => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
            _ => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_MASK,
        };
        for (attribute, value) in [
            (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes as u32),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, self.alignment(self.product.a)),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, self.alignment(self.product.b)),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, self.alignment(self.product.d)),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, self.alignment(self.product.d)),
        ] {
            set!(cublasLtMatmulPreferenceSetAttribute, wishes, attribute, value)?;
        }
        let [a, b, c, d] = self.layouts.each_ref().map(|layout| layout.handle);
        let (blas, operation, mut found) = (self.blas.0.handle, self.operation.handle, 0);
        // SAFETY: a result is numbers alone, and a status of 0 is success.
        let mut results: Vec<sys::cublasLtMatmulHeuristicResult_t> =
            vec![unsafe { std::mem::zeroed() }; count];
        // SAFETY: the handles are alive, and there is room for `count` results.
        card.with(|| unsafe {
            call!(cublasLtMatmulAlgoGetHeuristic(
                blas,
                operation,
                a,
                b,
                c,
                d,
                wishes.handle,
                count as i32,
                results.as_mut_ptr(),
                &mut found
            ))
        })?;
        let usable = results.iter().take(found as usize).filter(|result| result.state as u32 == 0);
        Ok(usable.map(|result| Algorithm(result.algo)).collect())
    }

    /// The power of two, up to 16, that divides the address of each matrix of the batch.
    fn alignment(&self, matrix: Matrix) -> u32 {
        let stride = if self.product.batches > 1 { matrix.batch_stride } else { 0 };
        1 << ((matrix.start | stride) * self.product.dtype.size()).trailing_zeros().min(4)
    }

    /// # Safety
    /// The stream's contract, and the algorithm was found for an equal product.
    pub(crate) unsafe fn enqueue(&self, algorithm: Algorithm, stream: &Stream) -> Result<()> {
        static SINGLE: [f32; 2] = [0.0, 1.0];
        static DOUBLE: [f64; 2] = [0.0, 1.0];
        let scalar = |number: usize| match self.product.dtype {
            DType::F64 => (&raw const DOUBLE[number]).cast::<c_void>(),
            _ => (&raw const SINGLE[number]).cast(),
        };
        let (alpha, beta) = (scalar(1), scalar(self.product.c.is_some().into()));
        let pointer = |address: Address| with_exposed_provenance_mut::<c_void>(address as usize);
        let [a, b, c, d] = self.addresses.map(pointer);
        let [of_a, of_b, of_c, of_d] = self.layouts.each_ref().map(|layout| layout.handle);
        let (blas, operation) = (self.blas.0.handle, self.operation.handle);
        let (workspace, bytes) = (self.workspace, self.workspace_bytes);
        // SAFETY: the caller's promise. The scalars are on the host, which is the default.
        self.blas.0.card.with(|| unsafe {
            call!(cublasLtMatmul(
                blas,
                operation,
                alpha,
                a,
                of_a,
                b,
                of_b,
                beta,
                c,
                of_c,
                d,
                of_d,
                &algorithm.0,
                pointer(workspace),
                bytes,
                stream.0.handle.cast()
            ))
        })
    }
}
