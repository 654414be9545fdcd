//! `cargo xtask`: tasks for Slipway's developers.

mod bench;
mod checks;
mod go;
mod python;
mod shell;
mod tools;

use std::process::ExitCode;

const USAGE: &str = "\
Usage: cargo xtask test [--full]
       cargo xtask sdk
       cargo xtask go
       cargo xtask bench NAME [--check] [--quick] [--peer PEER]
       cargo xtask chaos --seed N [--jobs N] [--faults N] [--patience SECONDS]

test runs the formatters, the linters, the unit tests and the cluster tests.
  --full   Also run the tests in modules named `slow`, and the outcome tests on Kubernetes 1.30

sdk generates the Python SDK's models and calls from the OpenAPI document.

go builds the tests in tests/go, for the cluster test that runs them. test does this too.

chaos runs mixed jobs under random faults, and checks every guarantee.

bench builds in release mode, and measures Slipway beside a baseline in one run.
  --check  Exit 1 if a target is missed
  --quick  Use a small size, which only shows that the benchmark works
  --peer   Also measure an operator that is already running; see docs/performance.md";

fn usage() -> String {
    format!("{USAGE}\n  NAME     One of: {}", bench::names().join(", "))
}

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let outcome = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["test"] => checks::run_all("default"),
        ["test", "--full"] => checks::run_all("full"),
        ["sdk"] => python::generate_sdk(),
        ["go"] => go::build(),
        ["bench", name, ref flags @ ..] if bench::names().iter().any(|it| it == name) => {
            bench::run(&format!("bench-{name}"), flags)
        }
        ["chaos", ref flags @ ..] => bench::run("chaos", flags),
        ["--help" | "-h"] | ["test" | "bench", "--help" | "-h"] => {
            println!("{}", usage());
            Ok(())
        }
        _ => {
            eprintln!("{}", usage());
            return ExitCode::from(2);
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
