//! The ClusterTrainingRuntimes that Slipway installs, under the names that Kubeflow's SDK and
//! examples use. Their images are the ones that Kubeflow's users already have.

use serde_json::{Value, json};
use slipway_resources::kinds::Group;
use slipway_resources::training::trainer::RuntimeKind;

use super::{INITIALIZERS, LAUNCHER, NODE, STEP_LABEL, TRAINER_STEP, torchtune};

const IMAGES: &str = "ghcr.io/kubeflow/trainer";

pub fn shipped_runtimes() -> Vec<Value> {
    let llama = ["tokenizer.path=/workspace/model/original/tokenizer.model"];
    let qwen = [
        "tokenizer.path=/workspace/model/vocab.json",
        "tokenizer.merges_file=/workspace/model/merges.txt",
    ];
    vec![
        one_job("torch", "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"),
        one_job("jax", "nvcr.io/nvidia/jax:25.10-py3"),
        one_job("xgboost", &format!("{IMAGES}/xgboost-runtime")),
        over_mpi("deepspeed"),
        over_mpi("mlx"),
        fine_tuning("llama3.2-1b", "meta-llama/Llama-3.2-1B-Instruct", &llama),
        fine_tuning("llama3.2-3b", "meta-llama/Llama-3.2-3B-Instruct", &llama),
        fine_tuning("qwen2.5-1.5b", "Qwen/Qwen2.5-1.5B-Instruct", &qwen),
    ]
}

fn runtime(name: &str, framework: &str, mut policy: Value, set: &Value) -> Value {
    policy["numNodes"] = 1.into();
    let labels = json!({"trainer.kubeflow.org/framework": framework, "app.kubernetes.io/managed-by": "slipway"});
    json!({
        "apiVersion": Group::Trainer.api_version(),
        "kind": RuntimeKind::Cluster.name(),
        "metadata": {"name": name, "labels": labels},
        "spec": {"mlPolicy": policy, "template": {"spec": set}},
    })
}

fn job(name: &str, step: Option<&str>, pod: &Value) -> Value {
    let mut job = json!({"name": name, "template": {"spec": {"template": {"spec": pod}}}});
    if let Some(step) = step {
        job["template"]["metadata"] = json!({"labels": {STEP_LABEL: step}});
    }
    job
}

fn one_job(framework: &str, image: &str) -> Value {
    let pod = json!({"containers": [{"name": NODE, "image": image}]});
    let set = json!({"replicatedJobs": [job(NODE, Some(TRAINER_STEP), &pod)]});
    runtime(&format!("{framework}-distributed"), framework, json!({framework: {}}), &set)
}

/// These images have the user `mpiuser`, whose sshd listens on port 2222.
fn over_mpi(framework: &str) -> Value {
    let launcher = json!({
        "securityContext": {"runAsUser": 1000, "fsGroup": 1000},
        "containers": [{"name": NODE, "image": format!("{IMAGES}/{framework}-runtime")}],
    });
    let mut worker = launcher.clone();
    let sshd = &mut worker["containers"][0];
    sshd["command"] = json!(["/usr/sbin/sshd", "-De", "-f", "/home/mpiuser/.sshd_config"]);
    sshd["readinessProbe"] = json!({"tcpSocket": {"port": 2222}, "periodSeconds": 2});
    let jobs = [job(NODE, None, &worker), job(LAUNCHER, Some(TRAINER_STEP), &launcher)];
    let mpi = json!({"sshAuthMountPath": "/home/mpiuser/.ssh", "runLauncherAsNode": true});
    let name = format!("{framework}-distributed");
    runtime(&name, framework, json!({"mpi": mpi}), &json!({"replicatedJobs": jobs}))
}

fn fine_tuning(model: &str, repository: &str, tokenizer: &[&str]) -> Value {
    let name = format!("torchtune-{model}");
    let mounts = json!([{"name": "initializer", "mountPath": "/workspace"}]);
    let download = |((_, step), source): ((_, &str), &str)| {
        let container = json!({
            "name": step,
            "image": format!("{IMAGES}/{step}"),
            "env": [{"name": "STORAGE_URI", "value": format!("hf://{source}")}],
            "volumeMounts": mounts,
        });
        job(step, Some(step), &json!({"containers": [container]}))
    };
    let sources = INITIALIZERS.into_iter().zip(["tatsu-lab/alpaca", repository]);
    let mut jobs = Vec::from_iter(sources.map(download));
    let command = format!(
        "tune run --rdzv_endpoint=localhost:29500 full_finetune_distributed --config {}_full \
         dataset=torchtune.datasets.instruct_dataset dataset.source=parquet \
         dataset.data_dir=/workspace/dataset/data output_dir=/workspace/output \
         checkpointer.checkpoint_dir=/workspace/model {}",
        torchtune::model_of(&name),
        tokenizer.join(" "),
    );
    let container = json!({
        "name": NODE,
        "image": format!("{IMAGES}/torchtune-trainer"),
        "command": Vec::from_iter(command.split(' ')),
        "resources": {"limits": {"nvidia.com/gpu": 2}},
        "volumeMounts": mounts,
    });
    let mut trainer = job(NODE, Some(TRAINER_STEP), &json!({"containers": [container]}));
    trainer["dependsOn"] =
        INITIALIZERS.map(|(_, step)| json!({"name": step, "status": "Complete"})).into();
    jobs.push(trainer);
    let claim = json!({
        "metadata": {"name": "initializer"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "20Gi"}}},
    });
    let set = json!({"replicatedJobs": jobs, "volumeClaimPolicies": [{"templates": [claim]}]});
    runtime(&name, "torchtune", json!({"torch": {}}), &set)
}
