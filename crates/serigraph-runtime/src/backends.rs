//! Pairs each type of device with the built-in backend that runs it, and the discovery that finds it.

use std::sync::Arc;

use serigraph_core::{DeviceType, Target};
use serigraph_cpu::CpuBackend;
use serigraph_device::{Backend, DeviceManager, Environment};

/// A manager that finds every type of device that has a built-in backend.
pub fn device_manager(environment: Environment) -> DeviceManager {
    let manager = DeviceManager::new(environment);
    #[cfg(feature = "cuda")]
    let manager = manager.with_discovery(Arc::new(serigraph_cuda::CudaDiscovery::new()));
    manager
}

/// The built-in backend for a target, if there is one.
pub fn backend_for(target: &Target) -> Option<Arc<dyn Backend>> {
    match target.device_type() {
        DeviceType::Cpu => Some(Arc::new(CpuBackend::limited_to(target.capabilities()))),
        DeviceType::IpuModel | DeviceType::OfflineIpu => Some(Arc::new(CpuBackend::new())),
        #[cfg(feature = "cuda")]
        DeviceType::Cuda => Some(Arc::new(serigraph_cuda::CudaBackend::new())),
        _ => None,
    }
}
