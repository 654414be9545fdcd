//! What `mpirun` needs to reach its workers over SSH: keys, a hostfile and variables.

use serde_json::{Value, json};

use super::{CONFIG_DIR, Distribution, HOSTFILE, own_name};
use crate::extra::{Extra, ExtraKind, Ownership};
use crate::framework::PodContext;
use crate::job::Job;
use crate::pod::Pod;

pub(crate) const ROOT_KEY_DIR: &str = "/root/.ssh";
/// A worker's sshd may start to listen a moment after its container has started.
const SSH_ARGS: &str = "-o ConnectionAttempts=10";

/// Upstream's names for the objects, after the job's own, and for their volumes.
#[derive(Debug)]
pub(crate) struct Names {
    pub secret: &'static str,
    pub secret_volume: &'static str,
    pub config_map: &'static str,
    pub config_volume: &'static str,
}

#[derive(Debug)]
pub(crate) struct Ssh {
    pub names: &'static Names,
    pub distribution: Distribution,
    pub slots: u32,
    pub key_dir: String,
}

impl Ssh {
    pub fn mount_keys(&self, pod: &mut Pod, job: &Job) {
        // Root owns the files. ssh refuses a user's own key if others can read it, and any other user
        // can read it only through the pod's group or as everyone can.
        let private_mode = match pod.spec()["securityContext"]["fsGroup"].is_null() {
            _ if self.key_dir.trim_end_matches('/') == ROOT_KEY_DIR => 0o600,
            true => 0o644,
            false => 0o640,
        };
        let items = json!([
            {"key": "ssh-privatekey", "path": "id_rsa", "mode": private_mode},
            {"key": "ssh-publickey", "path": "id_rsa.pub"},
            {"key": "ssh-publickey", "path": "authorized_keys"},
        ]);
        let source = json!({"secretName": self.secret_name(job), "items": items});
        pod.volume(json!({"name": self.names.secret_volume, "secret": source}));
        pod.main().mount(self.names.secret_volume, &self.key_dir);
    }

    pub fn configure_launcher(&self, pod: &mut Pod, context: PodContext, is_in_hostfile: bool) {
        let PodContext { job, replica, options } = context;
        if (is_in_hostfile || self.distribution != Distribution::OpenMpi)
            && let Some(wait) = own_name::container(&job.namespace_host(replica), options)
        {
            pod.init_container(wait);
        }
        // It may hold a script.
        let source = json!({"name": self.config_map_name(job), "defaultMode": 0o555});
        pod.volume(json!({"name": self.names.config_volume, "configMap": source}));
        let mut main = pod.main();
        main.mount(self.names.config_volume, CONFIG_DIR);
        match self.distribution {
            Distribution::OpenMpi => {
                // Open MPI 5 finds itself in the hostfile only by its short name. It would
                // otherwise log in to the launcher, which runs no sshd.
                if is_in_hostfile {
                    main.env_unless_set("PRTE_MCA_prte_keep_fqdn_hostnames", "false");
                }
                // Open MPI 5 reads the second name of each.
                for (old, new, value) in [
                    ("orte_default_hostfile", "prte_default_hostfile", HOSTFILE),
                    ("orte_keep_fqdn_hostnames", "prte_keep_fqdn_hostnames", "true"),
                    ("orte_set_default_slots", "prte_set_default_slots", &self.slots.to_string()),
                    ("plm_rsh_args", "plm_ssh_args", SSH_ARGS),
                ] {
                    main.env(&format!("OMPI_MCA_{old}"), value);
                    main.env_unless_set(&format!("PRTE_MCA_{new}"), value);
                }
            }
            Distribution::Intel => {
                main.env("I_MPI_HYDRA_HOST_FILE", HOSTFILE);
                main.env("I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS", SSH_ARGS);
                main.env("I_MPI_PERHOST", self.slots);
            }
            Distribution::Mpich => {
                main.env("HYDRA_HOST_FILE", HOSTFILE);
                main.env("HYDRA_LAUNCH_EXTRA_ARGS", SSH_ARGS);
            }
        }
    }

    /// The ConfigMap, with the hostfile and `files`, and the Secret.
    pub fn extras(&self, job: &Job, hosts: &[String], mut files: Value) -> Vec<Extra> {
        files["hostfile"] = self.distribution.hostfile(hosts, self.slots).into();
        let metadata = json!({"labels": {"app": job.name}});
        let config = json!({"metadata": metadata, "data": files});
        // The keys are made as the Secret is created, so that no plan holds them.
        let secret =
            json!({"metadata": metadata, "type": "kubernetes.io/ssh-auth", "immutable": true});
        let secret = Extra {
            ownership: Ownership::WriteOnly,
            // An earlier job of this name loses its Secret at about the time that it loses this.
            follows: Some(ExtraKind::CONFIG_MAP),
            ..job.owned(ExtraKind::SSH_KEYS, &self.secret_name(job), secret)
        };
        vec![
            job.owned(ExtraKind::CONFIG_MAP, &self.config_map_name(job), config).required(),
            secret.required(),
        ]
    }

    fn secret_name(&self, job: &Job) -> String {
        format!("{}-{}", job.name, self.names.secret)
    }

    fn config_map_name(&self, job: &Job) -> String {
        format!("{}-{}", job.name, self.names.config_map)
    }
}
