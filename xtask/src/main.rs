//! `cargo xtask`: tasks for Slipway's developers.

mod checks;
mod python;
mod shell;
mod tools;

use std::process::ExitCode;

const USAGE: &str = "\
Usage: cargo xtask test [--full]

Runs the formatters, the linters, the unit tests and the cluster tests.

  --full  Also run the tests in modules named `slow`";

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let outcome = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["test"] => checks::run_all("default"),
        ["test", "--full"] => checks::run_all("full"),
        ["--help" | "-h"] | ["test", "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => {
            eprintln!("{USAGE}");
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
