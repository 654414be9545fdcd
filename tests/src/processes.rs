//! What the kernel says that a group of processes uses.

use std::fs;
use std::path::Path;

#[derive(Clone, Default)]
pub struct Processes(pub Vec<u32>);

impl Processes {
    /// These programs of the sandbox in `directory`, and their children.
    pub fn of_sandbox(directory: &Path, programs: &[&str]) -> Self {
        let entries = fs::read_dir("/proc").expect("Linux has it").flatten();
        let all = Vec::from_iter(entries.filter_map(|it| it.file_name().to_str()?.parse().ok()));
        let directory = format!("{}/", directory.display());
        let is_named = |id: &u32| {
            programs.contains(&read(*id, "comm").trim())
                && read(*id, "cmdline").contains(&directory)
        };
        let named = Vec::from_iter(all.iter().copied().filter(is_named));
        let is_child = |id: &u32| named.contains(&(field(*id, "status", "PPid:") as u32));
        Self(all.into_iter().filter(|id| named.contains(id) || is_child(id)).collect())
    }

    /// The seconds for which their threads have run.
    pub fn cpu(&self) -> f64 {
        let threads = self.0.iter().flat_map(|id| fs::read_dir(format!("/proc/{id}/task")));
        let nanos = threads.flatten().flatten().filter_map(|thread| {
            let counters = fs::read_to_string(thread.path().join("schedstat")).ok()?;
            counters.split(' ').next()?.parse::<f64>().ok()
        });
        nanos.fold(0.0, |sum, it| sum + it / 1e9)
    }

    /// The resident memory of each, in MiB, as if no two were on one node.
    pub fn resident(&self) -> Vec<f64> {
        self.0.iter().map(|id| mebibytes(*id, "VmRSS:")).collect()
    }

    /// Their memory in MiB, with the pages that they share counted once.
    pub fn proportional(&self) -> f64 {
        self.0.iter().map(|id| field(*id, "smaps_rollup", "Pss:")).sum::<f64>() / 1024.0
    }
}

/// The most memory that a running process has had resident, in MiB.
pub fn peak_mebibytes(id: u32) -> f64 {
    mebibytes(id, "VmHWM:")
}

fn mebibytes(id: u32, name: &str) -> f64 {
    let size = field(id, "status", name) / 1024.0;
    assert!(size > 0.0, "process {id} is not running");
    size
}

/// Empty once the process has ended.
fn read(id: u32, file: &str) -> String {
    fs::read_to_string(format!("/proc/{id}/{file}")).unwrap_or_default()
}

fn field(id: u32, file: &str, name: &str) -> f64 {
    let text = read(id, file);
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    value.and_then(|value| value.parse().ok()).unwrap_or(0.0)
}
