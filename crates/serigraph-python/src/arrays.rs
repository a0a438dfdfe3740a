//! NumPy's arrays as tensors, and tensors as arrays, neither with a copy.

#![allow(unsafe_code, reason = "shares memory with NumPy")]

use std::collections::HashMap;
use std::ptr;

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods, dtype};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;
use serigraph::core::f16;
use serigraph::{DType, Tensor, TensorInfo, TensorSpec, TensorView};

use crate::error::Failure;

fn dtype_of(descr: &Bound<'_, PyArrayDescr>) -> Option<DType> {
    Some(match (descr.kind(), descr.itemsize()) {
        _ if descr.is_native_byteorder() == Some(false) => return None,
        (b'b', 1) => DType::Bool,
        (b'u', 1) => DType::U8,
        (b'i', 1) => DType::I8,
        (b'u', 2) => DType::U16,
        (b'i', 2) => DType::I16,
        (b'u', 4) => DType::U32,
        (b'i', 4) => DType::I32,
        (b'u', 8) => DType::U64,
        (b'i', 8) => DType::I64,
        (b'f', 2) => DType::F16,
        (b'f', 4) => DType::F32,
        (b'f', 8) => DType::F64,
        (b'V', 2) if descr.typeobj().name().is_ok_and(|name| name == "bfloat16") => DType::BF16,
        _ => return None,
    })
}

fn descr_of(py: Python<'_>, of: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    Ok(match of {
        DType::Bool => dtype::<bool>(py),
        DType::I32 => dtype::<i32>(py),
        DType::I64 => dtype::<i64>(py),
        DType::F16 => dtype::<f16>(py),
        DType::F32 => dtype::<f32>(py),
        _ => py
            .import("serigraph._arrays")?
            .call_method1("numpy_dtype", (of.name(),))?
            .cast_into()?,
    })
}

/// An array that is dense, aligned and of one of our types.
pub(crate) struct Array<'py>(Bound<'py, PyUntypedArray>, DType);

impl<'py> Array<'py> {
    fn as_it_is(value: &Bound<'py, PyAny>) -> Option<Self> {
        let array = value
            .cast::<PyUntypedArray>()
            .ok()
            .filter(|it| it.is_c_contiguous() && it.is_aligned())?;
        Some(Self(array.clone(), dtype_of(&array.dtype())?))
    }

    /// `what` names it in an error. A value that has no type of its own, such as a list, gets `wanted`.
    pub(crate) fn new(
        value: &Bound<'py, PyAny>,
        what: impl Fn() -> String,
        wanted: Option<DType>,
    ) -> PyResult<Self> {
        if let Some(array) = Self::as_it_is(value) {
            return Ok(array);
        }
        let arguments = (value, what(), wanted.map(DType::name));
        let dense = value.py().import("serigraph._arrays")?.call_method1("dense", arguments)?;
        let Some(array) = Self::as_it_is(&dense) else {
            let (dtype, fix) = (dense.getattr("dtype")?, wanted.map_or("numbers", DType::name));
            return Err(Failure::new(
                "InputError",
                format!("{} has the type {dtype}; give {fix}", what()),
            )
            .into());
        };
        Ok(array)
    }

    pub(crate) fn view(&self) -> Result<TensorView<'_>, Failure> {
        let info = TensorInfo::of_shape(self.1, self.0.shape())?;
        let bytes = match info.bytes() {
            0 => &[],
            // SAFETY: a dense array has so many bytes, and NumPy neither moves nor frees them while we
            // hold it. Another thread that writes to them meanwhile only changes numbers, since every
            // index is checked where it is used.
            len => unsafe {
                let fields = npyffi::_PyArray_GET_ITEM_DATA(self.0.as_array_ptr());
                std::slice::from_raw_parts((*fields).data.cast(), len)
            },
        };
        Ok(TensorView::from_bytes(info, bytes)?)
    }
}

/// The type of each tensor that may be given.
#[derive(Default)]
pub(crate) struct Types(HashMap<String, DType>);

impl Types {
    pub(crate) fn of<'a>(specs: impl IntoIterator<Item = &'a TensorSpec>) -> Self {
        Self(specs.into_iter().map(|spec| (spec.name().to_string(), spec.dtype())).collect())
    }
}

/// Arrays by name.
pub(crate) struct Named<'py>(Vec<(PyBackedStr, Array<'py>)>);

impl<'py> Named<'py> {
    /// Leaves out what is `None`. `kind` is what an error calls one.
    pub(crate) fn new(values: &Bound<'py, PyDict>, kind: &str, types: &Types) -> PyResult<Self> {
        // Converting a value runs Python, during which another thread could change the dict.
        let values = Vec::from_iter(values.iter().filter(|(_, value)| !value.is_none()));
        let each = values.into_iter().map(|(name, value)| {
            let name: PyBackedStr = name.extract()?;
            let array =
                Array::new(&value, || format!("{kind} `{name}`"), types.0.get(&*name).copied())?;
            Ok((name, array))
        });
        each.collect::<PyResult<_>>().map(Self)
    }

    pub(crate) fn views(&self) -> Result<Vec<(&str, TensorView<'_>)>, Failure> {
        self.0.iter().map(|(name, array)| Ok((&**name, array.view()?))).collect()
    }
}

/// Holds the memory of one array.
#[pyclass(frozen, module = "serigraph._native")]
struct Memory(#[allow(dead_code, reason = "NumPy has a pointer into it")] Tensor);

pub(crate) fn to_array(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    let descr = descr_of(py, tensor.dtype())?;
    let mut dims = Vec::from_iter(tensor.shape().iter().map(|&len| len as npy_intp));
    // NumPy makes an empty one itself.
    let data =
        if tensor.bytes().is_empty() { ptr::null_mut() } else { tensor.bytes_mut().as_mut_ptr() };
    let memory = Bound::new(py, Memory(tensor))?;
    // SAFETY: the data is dense, of this type and shape, and on the heap, where nothing else touches it.
    // The array keeps it alive as its base. Both calls take over the reference that they are given.
    unsafe {
        let (class, descr) =
            (npyffi::get_type_object(py, NpyTypes::PyArray_Type), descr.into_dtype_ptr());
        let (rank, flags) =
            (dims.len() as i32, if data.is_null() { 0 } else { NPY_ARRAY_WRITEABLE });
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            class,
            descr,
            rank,
            dims.as_mut_ptr(),
            ptr::null_mut(),
            data.cast(),
            flags,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), memory.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
