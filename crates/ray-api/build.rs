use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).open_files(["serve.proto", "config.proto"])?;
    let descriptors = Path::new(&env::var("OUT_DIR")?).join("descriptors.bin");
    fs::write(descriptors, compiler.encode_file_descriptor_set())?;
    // Sorted maps, so that the same request always gives the same object.
    let generator = tonic_prost_build::configure().build_client(false).btree_map(".");
    Ok(generator.compile_fds(compiler.file_descriptor_set())?)
}
