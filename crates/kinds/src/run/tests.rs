use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{EntryType, Header};

use super::*;
use crate::Kind;

/// An entry whose name has ` -> ` is a link. Names are written unchecked.
fn archive(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (name, bytes) in files {
        let mut header = Header::new_gnu();
        let (name, target) = name.split_once(" -> ").unwrap_or((name, ""));
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        if !target.is_empty() {
            header.set_entry_type(EntryType::Symlink);
            header.set_link_name(target).unwrap();
        }
        header.set_mode(0o644);
        header.set_size(bytes.len() as u64);
        header.set_cksum();
        tar.append(&header, *bytes).unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap()
}

fn run(options: Value) -> Run {
    let mut run = json!({"namespace": "team", "script": "train.py"});
    run["archive"] = BASE64_STANDARD.encode(archive(&[("train.py", b""), ("a.txt", b"")])).into();
    run.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
    serde_json::from_value(run).unwrap()
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

#[test]
fn the_options_become_a_job_that_draws_no_warning() {
    let volumes = json!([{"claim": "data", "path": "/a"}, {"claim": "data", "path": "/b"}]);
    let options = json!({
        "workers": 4, "gpus": 8, "memory": "1Gi", "queue": "night", "volumes": volumes,
        "args": ["$(HOME)", "a b; $$"], "env": {"A": "$(B)"},
    });
    let Manifests { job, warnings, .. } = run(options).manifests(0xabc).unwrap();
    assert_eq!(warnings, [""; 0]);
    assert_eq!(job["metadata"]["name"], "train-00abc");
    assert_eq!(job["metadata"]["labels"][queue::LABEL], "night");
    assert_eq!(job["spec"]["nprocPerNode"], "8");
    let workers = &job["spec"]["pytorchReplicaSpecs"]["Worker"];
    assert_eq!(workers["replicas"], 3);
    let pod = &workers["template"]["spec"];
    let main = &pod["containers"][0];
    assert_eq!(main["args"], json!(["$$$$(HOME)", "a b; $$$$$$$$"]));
    assert_eq!(main["env"][0]["value"], "$$(B)");
    assert_eq!(main["resources"]["limits"], json!({"memory": "1Gi", "nvidia.com/gpu": "8"}));
    assert_eq!(pod["initContainers"][0]["resources"]["limits"], json!({"memory": "1Gi"}));
    assert_eq!(pod["volumes"].to_string().matches("claimName").count(), 1);
    assert_eq!(main["volumeMounts"][3], json!({"name": "claim-0", "mountPath": "/b"}));
}

#[test]
fn a_refusal_starts_with_the_option() {
    let packed = |files: &[(&str, &[u8])]| json!(BASE64_STANDARD.encode(archive(files)));
    for (field, value) in [
        ("workers", json!(0)),
        ("gpus", json!(u32::MAX)),
        ("memory", json!("-1")),
        ("image", json!("")),
        ("queue", json!("a b")),
        ("labels", json!({"lr": "1e+3"})),
        ("env", json!({"A=B": ""})),
        ("args", json!(["x".repeat(100_000)])),
        ("volumes", json!([{"claim": "a", "path": "data"}])),
        ("volumes", json!([{"claim": "a", "path": "/code/"}])),
        ("script", json!("other.py")),
        ("script", json!("a.txt")),
        ("archive", json!("!")),
        ("archive", json!("AAAA")),
        ("archive", packed(&[("../a", b"")])),
        ("archive", packed(&[("a/b -> ../../c", b"")])),
        ("archive", packed(&[("train.py", &noise(code::MAX_BYTES))])),
    ] {
        let refusal = run(json!({field: value})).manifests(1).unwrap_err();
        assert!(refusal.starts_with(field), "{field}: {refusal}");
    }
    assert!(run(json!({"name": "Not_a_name"})).manifests(1).unwrap_err().contains("name"));
}

#[test]
fn any_script_gives_a_valid_name() {
    for (script, name) in [("a/Train_GPT.py", "train-gpt"), ("01 é x.py", "x"), ("_.py", "run")] {
        assert_eq!(default_name(script, 1), format!("{name}-00001"));
    }
}

#[test]
fn a_rerun_has_the_same_bytes_in_config_maps_of_its_own() {
    let bytes = archive(&[("train.py", &noise(code::PART_BYTES * 2))]);
    let mut run = run(json!({"workers": 2}));
    run.set_archive(&bytes);
    let first = run.manifests(1).unwrap();
    let kind = Kind::find("kubeflow.org/v1", "PyTorchJob").unwrap();
    let past = kind.rerun_manifest(&first.job, "u").unwrap();
    assert!(Manifests::with_code(past.clone(), b"other", 2).unwrap_err().contains("digest"));

    let again = Manifests::with_code(past, &bytes, 2).unwrap();
    assert!(code::parts_of(&first.job).iter().all(|old| !again.job.to_string().contains(old)));
    assert_eq!(code::parts_of(&again.job).len(), 3);
    let mut joined = Vec::new();
    for (part, name) in again.parts.iter().zip(code::parts_of(&again.job)) {
        assert_eq!(part["metadata"]["name"], name);
        assert_eq!(again.job["spec"].to_string().matches(name).count(), 2);
        assert!(part.to_string().len() < 250 << 10, "too large for `kubectl apply`");
        let data = part["binaryData"][code::KEY].as_str().unwrap();
        joined.extend(BASE64_STANDARD.decode(data).unwrap());
    }
    assert_eq!(joined, bytes);
}
