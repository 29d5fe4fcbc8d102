//! Generates the gRPC control API, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=control.proto");
    #[cfg(feature = "control")]
    tonic_prost_build::configure()
        .message_attribute(".", "#[derive(serde::Serialize)]")
        .compile_fds(protox::compile(["control.proto"], ["."])?)?;
    Ok(())
}
