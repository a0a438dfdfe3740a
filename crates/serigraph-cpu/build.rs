//! Tells the tests which instruction sets the building machine has, so that a test of any other is
//! reported as ignored. The library itself asks the processor at run time.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(host_has_avx2, host_has_avx512)");
    #[cfg(target_arch = "x86_64")]
    if std::env::var("HOST") == std::env::var("TARGET") {
        use std::arch::is_x86_feature_detected as has;
        if has!("avx2") && has!("fma") && has!("f16c") {
            println!("cargo::rustc-cfg=host_has_avx2");
        }
        if has!("avx512f") && has!("avx512vl") && has!("avx512bw") && has!("avx512dq") {
            println!("cargo::rustc-cfg=host_has_avx512");
        }
    }
}
