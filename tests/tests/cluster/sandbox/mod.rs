//! The sandbox itself: it works, stays isolated, and leaves nothing.

mod faults;
mod harness;
mod lifetime;
mod nodes;
mod pods;
mod slow;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;
use slipway_tests::{eventually, slipway_binary};

pub fn sandbox_command(name: &str, args: &[&str]) -> Command {
    let mut command = Command::new(slipway_binary());
    command.arg("sandbox").args(args).env("SLIPWAY_SANDBOX", name);
    command
}

/// Stops a background sandbox even if the test fails.
pub struct Down(pub Command);

impl Drop for Down {
    fn drop(&mut self) {
        let _ = self.0.output();
    }
}

fn dir_of(name: &str) -> PathBuf {
    Path::new("/var/tmp/slipway-0").join(name)
}

/// Processes that name the sandbox in their arguments, or are in its cgroups as its pods are.
fn processes_of(name: &str) -> Vec<String> {
    let describe = |process: PathBuf| {
        let read = |file| fs::read_to_string(process.join(file)).ok();
        let (line, cgroups) = (read("cmdline")?, read("cgroup")?);
        (line.contains(name) || cgroups.contains(name)).then_some(line).filter(|l| !l.is_empty())
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| describe(entry.path())).collect()
}

fn cgroups_of(name: &str) -> String {
    let mut find = Command::new("find");
    find.args(["/sys/fs/cgroup", "-name", &format!("slipway-{name}"), "-print", "-prune"]);
    String::from_utf8(find.output().unwrap().stdout).unwrap()
}

pub async fn assert_nothing_left(name: &str) {
    assert!(!dir_of(name).exists());
    assert_eq!(cgroups_of(name), "");
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(name));
    await_no_processes(name).await;
}

async fn await_no_processes(name: &str) {
    eventually("its processes to end", async || {
        let left = processes_of(name);
        ensure!(left.is_empty(), "{left:?}");
        Ok(())
    })
    .await;
}

/// What a node would change if it could.
fn host_settings() -> Vec<String> {
    let files = [
        "sys/kernel/panic",
        "sys/kernel/panic_on_oops",
        "sys/vm/overcommit_memory",
        "sys/net/ipv4/ip_forward",
        "sys/net/ipv4/conf/all/route_localnet",
        "sys/net/bridge/bridge-nf-call-iptables",
        "sys/kernel/hostname",
        "sys/kernel/random/boot_id",
        "sys/kernel/threads-max",
        "net/route",
    ];
    let devices = fs::read_dir("/sys/class/net").unwrap().flatten();
    let devices = devices.map(|device| device.file_name().display().to_string());
    let read = |file: &&str| format!("{file}: {:?}", fs::read_to_string(format!("/proc/{file}")));
    files.iter().map(read).chain(devices).collect()
}
