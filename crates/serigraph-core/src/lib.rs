//! The plain types that every Serigraph crate shares: element types and their names in other
//! systems, host tensors, and descriptions of machines.
//!
//! ```
//! use serigraph_core::{DType, OnnxDType, PopartDType, Tensor, TensorInfo, VarType};
//!
//! // Follow a type from a Paddle program to PopART, and on to our own.
//! let paddle = VarType::from_wire(5).expect("5 is FP32");
//! let popart = PopartDType::try_from(paddle)?;
//! assert_eq!(popart.name(), "FLOAT");
//! let dtype = DType::try_from(popart)?;
//! assert_eq!(OnnxDType::from(dtype).wire(), 1);
//!
//! // Describe a tensor of that type, and make one.
//! let info = TensorInfo::new(dtype, [2, 3])?;
//! assert_eq!((info.to_string().as_str(), info.bytes()), ("float32[2, 3]", 24));
//! let tensor = Tensor::new([2, 3], vec![0.5f32; 6])?;
//! assert_eq!(tensor.info(), &info);
//!
//! // A refusal names the type and both vocabularies.
//! let error = PopartDType::try_from(VarType::Uint32).unwrap_err().to_string();
//! assert!(error.starts_with("the Paddle VarType type UINT32 does not convert to PopART"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Conversions
//!
//! Each is a [`TryFrom`] that fails with a [`DTypeError`]. The first eight accept exactly what
//! Paddle's IPU support does. The *common* types are bool, uint8, int8, int16, int32, int64,
//! float16, float32 and float64. The *extra* types are bfloat16, complex64 and complex128.
//!
//! | From | To | Accepts |
//! |-|-|-|
//! | [`VarType`] | [`PopartDType`] | common, extra |
//! | [`VarType`] | [`OnnxDType`] | common, extra |
//! | [`VarType`] | [`PopartTypeName`] | common |
//! | [`PhiDType`] | [`PopartDType`] | common, extra |
//! | [`PopartDType`] | [`VarType`] | common, extra |
//! | [`OnnxDType`] | [`PopartDType`] | common, extra |
//! | [`PopefDType`] | [`PhiDType`] | common |
//! | [`PopefDType`] | [`VarType`] | common |
//! | [`OnnxDType`], [`PopartDType`] | [`DType`] | all 13 of [`DType`]; the way back is a [`From`] |

#[cfg(feature = "ndarray")]
mod array;
mod convert;
mod dtype;
mod info;
mod name;
mod scalar;
pub mod scratch;
mod target;
mod tensor;
mod vocabulary;

pub use convert::{DTypeError, PopartTypeName};
pub use dtype::{DType, Element};
pub use half::{bf16, f16};
pub use info::{TensorError, TensorId, TensorInfo};
pub use name::UnknownName;
#[doc(hidden)]
pub use name::parse_name;
pub use scalar::Scalar;
pub use target::{Capabilities, DeviceType, IpuVersion, Target};
pub use tensor::{Tensor, TensorView};
pub use vocabulary::{OnnxDType, PhiDType, PopartDType, PopefDType, VarType};
