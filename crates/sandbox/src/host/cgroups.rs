//! One cgroup for the sandbox in each hierarchy, with a child for each node. A node sees its cgroup
//! as the root, so its containers' cgroups are inside it and are removed with it.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{quoted, write_file};

/// The child cgroup in which a node's own programs run, on cgroup v2.
const LEAF: &str = "system";
pub const NEEDED: [&str; 3] = ["cpu", "memory", "pids"];
const RECORD: &str = "cgroups";
const UNIFIED_ROOT: &str = "/sys/fs/cgroup";

#[derive(Clone, Debug, PartialEq)]
struct Hierarchy {
    mount: PathBuf,
    /// As `/proc/self/cgroup` lists them. Empty for cgroup v2.
    controllers: String,
    /// Where our cgroup goes.
    parent: PathBuf,
}

impl Hierarchy {
    /// Whether the host uses only cgroup v2, as opposed to an empty v2 tree beside v1's
    /// controllers.
    fn is_unified(&self) -> bool {
        self.mount == Path::new(UNIFIED_ROOT)
    }
}

/// Pairs `/proc/self/mountinfo` with `/proc/self/cgroup`.
fn hierarchies(mountinfo: &str, membership: &str) -> Vec<Hierarchy> {
    let parse = |line: &str| {
        let (front, back) = line.split_once(" - ")?;
        let mut front = front.split(' ').skip(3);
        let root = front.next()?;
        let mount = PathBuf::from(front.next()?);
        let [kind, _, options] = back.split(' ').collect::<Vec<_>>()[..] else { return None };
        if !mount.starts_with(UNIFIED_ROOT) || !kind.starts_with("cgroup") {
            return None;
        }
        if kind == "cgroup2" {
            // On v2, a cgroup that holds processes, as ours does, cannot enable controllers for
            // children.
            return Some(Hierarchy { parent: mount.clone(), mount, controllers: String::new() });
        }
        let (controllers, own) = membership
            .lines()
            .filter_map(|line| line.split_once(':')?.1.split_once(':'))
            .find(|(names, _)| options.split(',').any(|o| names.split(',').next() == Some(o)))?;
        // Below our own cgroup, so that the caller's limits apply to the sandbox too.
        let parent = mount.join(Path::new(own).strip_prefix(root).unwrap_or(Path::new("")));
        Some(Hierarchy { mount, controllers: controllers.to_owned(), parent })
    };
    mountinfo.lines().filter_map(parse).collect()
}

pub struct Cgroups {
    groups: Vec<(Hierarchy, PathBuf)>,
    /// Whether our processes have moved to [`LEAF`].
    has_leaf: bool,
}

impl Cgroups {
    /// Creates the cgroups. Their paths are first written to `dir`, for clean-up after a crash.
    pub fn create(dir: &Path, name: &str) -> Result<Self> {
        let mountinfo = fs::read_to_string("/proc/self/mountinfo")?;
        let found = hierarchies(&mountinfo, &fs::read_to_string("/proc/self/cgroup")?);
        ensure!(!found.is_empty(), "no cgroups are mounted under {UNIFIED_ROOT}");
        let own = |hierarchy: Hierarchy| {
            let path = hierarchy.parent.join(format!("slipway-{name}"));
            (hierarchy, path)
        };
        let groups: Vec<_> = found.into_iter().map(own).collect();
        let paths: Vec<_> = groups.iter().map(|(_, path)| path).collect();
        write_file(&dir.join(RECORD), 0o600, serde_json::to_vec(&paths)?)?;
        Self::make(groups)
    }

    /// Creates cgroups inside these.
    pub fn child(&self, name: &str) -> Result<Self> {
        let mut groups = Vec::new();
        for (hierarchy, path) in &self.groups {
            if hierarchy.is_unified() {
                enable_controllers(path)?;
            }
            groups.push((Hierarchy { parent: path.clone(), ..hierarchy.clone() }, path.join(name)));
        }
        Self::make(groups)
    }

    fn make(groups: Vec<(Hierarchy, PathBuf)>) -> Result<Self> {
        for (hierarchy, path) in &groups {
            fs::create_dir_all(path)
                .with_context(|| format!("cannot create {}", path.display()))?;
            if hierarchy.controllers.split(',').any(|controller| controller == "cpuset") {
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    fs::write(path.join(file), fs::read(hierarchy.parent.join(file))?)?;
                }
            }
        }
        Ok(Self { groups, has_leaf: false })
    }

    /// Fails while any process in them is alive.
    pub fn remove(&self) -> Result<()> {
        for (_, path) in &self.groups {
            remove_tree(path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(())
    }

    /// Shell lines that move the shell into the cgroups.
    pub fn join_script(&self) -> String {
        let line = |(hierarchy, path): &(Hierarchy, PathBuf)| {
            let leaf = if self.has_leaf && hierarchy.is_unified() { LEAF } else { "" };
            format!("echo 0 >{}\n", quoted(path.join(leaf).join("cgroup.procs")))
        };
        self.groups.iter().map(line).collect()
    }

    /// Shell lines that, in a new cgroup namespace, mount each hierarchy again at its new root.
    pub fn remount_script(&self) -> String {
        let line = |Hierarchy { mount, controllers, .. }: &Hierarchy| {
            let kind = match controllers.as_str() {
                "" => "cgroup2".to_owned(),
                _ => format!("cgroup -o {}", quoted(controllers)),
            };
            format!("umount -l {0}\nmount -t {kind} cgroup {0}\n", quoted(mount))
        };
        self.groups.iter().map(|(hierarchy, _)| line(hierarchy)).collect()
    }

    /// On cgroup v2, moves our processes to a leaf so that containers can have controllers.
    pub fn delegate(&mut self) -> Result<()> {
        for (_, path) in self.groups.iter().filter(|(hierarchy, _)| hierarchy.is_unified()) {
            let leaf = path.join(LEAF);
            fs::create_dir(&leaf)?;
            for pid in fs::read_to_string(path.join("cgroup.procs"))?.lines() {
                fs::write(leaf.join("cgroup.procs"), pid)?;
            }
            enable_controllers(path)?;
        }
        self.has_leaf = true;
        Ok(())
    }
}

/// The controllers that containers need and that are not enabled at cgroup v2's root. systemd
/// enables only those that some unit asks for, so `cpu` is often missing.
pub fn missing_controllers() -> Vec<&'static str> {
    // cgroup v1 has no such file.
    let on = fs::read_to_string(Path::new(UNIFIED_ROOT).join("cgroup.subtree_control"));
    on.map(|on| missing(&on)).unwrap_or_default()
}

fn missing(on: &str) -> Vec<&'static str> {
    NEEDED.into_iter().filter(|name| !on.split_whitespace().any(|it| it == *name)).collect()
}

fn enable_controllers(path: &Path) -> Result<()> {
    for name in fs::read_to_string(path.join("cgroup.controllers"))?.split_whitespace() {
        fs::write(path.join("cgroup.subtree_control"), format!("+{name}"))
            .with_context(|| format!("cannot enable the {name} cgroup controller"))?;
    }
    Ok(())
}

/// Removes the cgroups that the sandbox in `dir` made, as soon as their processes have died.
pub fn remove_recorded(dir: &Path) -> Result<()> {
    let record = fs::read(dir.join(RECORD)).unwrap_or_default();
    // A truncated record can be ignored: no cgroup is created until the record is complete.
    for path in serde_json::from_slice::<Vec<PathBuf>>(&record).unwrap_or_default() {
        crate::wait::blocking(Duration::from_secs(20), || remove_tree(&path).is_ok());
        remove_tree(&path).with_context(|| format!("cannot remove cgroup {}", path.display()))?;
    }
    Ok(())
}

fn remove_tree(path: &Path) -> io::Result<()> {
    let entries = match fs::read_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    // On cgroup v1 a frozen process cannot die, and runc may have died before it thawed one.
    let _ = fs::write(path.join("freezer.state"), "THAWED");
    for entry in entries {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn v1_cgroups_go_below_the_callers() {
        let mounts = "36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755\n\
            37 36 0:33 / /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n\
            40 36 0:36 /box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
            46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
        let found = hierarchies(mounts, "4:memory:/box/job\n1:cpu,cpuacct:/\n0::/user\n");
        let parents: Vec<_> = found.iter().map(|hierarchy| hierarchy.parent.as_path()).collect();
        let expected = ["cpu,cpuacct", "memory/job", "unified"];
        assert_eq!(parents, expected.map(|path| Path::new(UNIFIED_ROOT).join(path)));
        assert_eq!(found[0].controllers, "cpu,cpuacct");
        assert!(!found.iter().any(Hierarchy::is_unified));
    }

    #[test]
    fn cpuset_is_not_mistaken_for_cpu() {
        assert_eq!(missing("cpuset memory pids\n"), ["cpu"]);
        assert!(missing("cpuset cpu io memory pids\n").is_empty());
    }

    #[test]
    fn a_v2_cgroup_goes_at_the_root() {
        let mounts = "35 24 0:30 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate\n";
        let found = hierarchies(mounts, "0::/user.slice/session-2.scope\n");
        assert_eq!(found.len(), 1);
        assert!(found[0].is_unified());
        assert_eq!(found[0].parent, Path::new(UNIFIED_ROOT));
    }
}
