fn main() {
    // The compiler tracks the embedded migrations, but would not notice a new one.
    println!("cargo::rerun-if-changed=../../migrations");
}
