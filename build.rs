//! Links the tools at a fixed address. Makefiles start them thousands of times on small inputs, and relocating a
//! position-independent executable would take a quarter of each such run's time.

fn main() {
    let get_target_cfg = |name| std::env::var(format!("CARGO_CFG_TARGET_{name}")).unwrap_or_default();
    if get_target_cfg("OS") == "linux"
        && get_target_cfg("ENV") == "gnu"
        && !get_target_cfg("FEATURE").contains("crt-static")
    {
        println!("cargo::rustc-link-arg-bins=-no-pie");
        // With the unwinder linked statically, the dynamic loader has one library fewer to load.
        println!("cargo::rustc-link-arg-bins=-Wl,--whole-archive,-l:libgcc_eh.a,--no-whole-archive");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
