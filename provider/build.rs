//! Links the provider.

fn main() {
    // Unlinked, `fi_dupinfo` would bind to its oldest version, which drops newer fields.
    println!("cargo::rustc-link-lib=fabric");
    // libfabric unloads providers at exit, when an endpoint left open still has a helper thread.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
