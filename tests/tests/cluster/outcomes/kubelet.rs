//! Each way in which a real kubelet ends a pod. Every program here exits 0 when it is signalled.

use kube::api::EvictParams;
use serde_json::{Value, json};
use slipway_client::{Outcome, Phase};
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::{Cluster, JobManifest, Options, Private, eventually, fleet};

use super::{FOREVER, GPUS, ONCE, endings, preempt_on, prints, take_gpus};

#[tokio::test]
async fn a_kill_for_the_pods_own_limit_or_probe_is_a_failure() {
    let cluster = Cluster::shared().await;
    type Case = (&'static str, &'static str, fn(&mut Value));
    let cases: [Case; 6] = [
        ("volume", "Evicted", |pod| {
            pod["volumes"] = json!([{"name": "small", "emptyDir": {"sizeLimit": "1Mi"}}]);
            pod["containers"][0]["volumeMounts"] = json!([{"name": "small", "mountPath": "/tmp"}]);
        }),
        ("layer", "Evicted", |pod| {
            pod["containers"][0]["resources"] = json!({"limits": {"ephemeral-storage": "1Mi"}});
        }),
        ("deadline", "DeadlineExceeded", |pod| pod["activeDeadlineSeconds"] = json!(15)),
        ("liveness", "Unhealthy", |pod| pod["containers"][0]["livenessProbe"] = failing_probe()),
        ("sidecar", "Unhealthy", |pod| {
            let mut sidecar = pod["containers"][0].clone();
            sidecar["name"] = json!("sidecar");
            pod["containers"][0]["livenessProbe"] = failing_probe();
            pod["containers"].as_array_mut().unwrap().push(sidecar);
        }),
        ("startup", "Unhealthy", |pod| pod["containers"][0]["startupProbe"] = failing_probe()),
    ];
    let (script, mut jobs) =
        (format!("head -c 2000000 /dev/zero >/tmp/file; {FOREVER}"), Vec::new());
    for (name, _, limit) in cases {
        jobs.push(
            JobManifest::workers(name, 1, "Never", &script)
                .pod("Worker", limit)
                .create(&cluster)
                .await,
        );
    }
    let within = JobManifest::workers("within", 1, "Never", "true").pod("Worker", |pod| {
        cases[0].2(pod);
        pod["containers"][0]["livenessProbe"] = json!({"exec": {"command": ["true"]}});
    });
    within.create(&cluster).await.reaches(Phase::Succeeded).await;
    for (job, (_, reason, _)) in jobs.iter().zip(cases) {
        assert_eq!(endings(&job.reaches(Phase::Failed).await), [(Outcome::Failed, reason)]);
    }
}

fn failing_probe() -> Value {
    json!({"exec": {"command": ["false"]}, "initialDelaySeconds": 2, "periodSeconds": 1})
}

#[tokio::test]
async fn a_kill_for_the_nodes_sake_is_a_disruption() {
    let cluster = Private::start_with(Options { gpus: GPUS, ..fleet(2, &[]) }).await;
    let on =
        |node: &str, pod: &mut Value| pod["nodeSelector"] = json!({"kubernetes.io/hostname": node});
    let lone = |name, node| {
        let job = JobManifest::workers(name, 1, "Never", &format!("echo up; {ONCE}"));
        job.policy("backoffLimit", 0).pod("Worker", |pod| on(node, pod))
    };
    let pressed = lone("pressed", "node-2").create(&cluster).await;
    let preempted = lone("preempted", "node").pod("Worker", |pod| take_gpus(pod, 1));
    let preempted = preempted.create(&cluster).await;

    // The master leaves with 0 as soon as its worker is signalled, and the worker is slow to stop.
    let flag = "/shared/signalled";
    let master = format!("[ $SLIPWAY_ATTEMPT != 1 ] || until [ -e {flag} ]; do sleep 0.1; done");
    let worker = format!("trap 'touch {flag}; sleep 8; exit 0' TERM; echo up; {FOREVER} & wait");
    let mount = |pod: &mut Value| {
        pod["volumes"] =
            json!([{"name": "shared", "hostPath": {"path": cluster.access.shared_dir()}}]);
        pod["containers"][0]["volumeMounts"] = json!([{"name": "shared", "mountPath": "/shared"}]);
        on("node", pod);
    };
    let polite = JobManifest::new(Group::Kubeflow, Framework::XgBoost, "polite")
        .role("Master", 1, "Never", &master)
        .role("Worker", 1, "Never", "")
        .pod("Master", mount)
        .pod("Worker", |pod| {
            mount(pod);
            take_gpus(pod, 1);
            pod["containers"][0]["command"] = json!(["sh", "-c", worker]);
        });
    let polite = polite.create(&cluster).await;
    for pod in ["pressed-worker-0", "preempted-worker-0", "polite-worker-0"] {
        prints(&cluster, pod, 1, "up").await;
    }
    polite.has_active(2).await;

    cluster.kill_kubelet("node").await;
    let press = async {
        cluster.put_under_pressure("node-2").await;
        pressed.until("to be evicted", |record| !record.attempts.is_empty()).await;
        cluster.restore("node-2").await;
    };
    tokio::join!(press, preempt_on(&cluster, "node"));
    let killed = (Outcome::Disrupted, "TerminationByKubelet");
    for job in [pressed, preempted] {
        let record = job.reaches(Phase::Succeeded).await;
        // The kubelet may also reject the next pod, if that is scheduled before the node is tainted.
        assert_eq!((endings(&record)[0], record.retries), (killed, 0), "{record:#?}");
        // An eviction may remove the container before its exit code is read.
        assert!(matches!(record.attempts[0].exit_code, Some(0) | None), "{record:#?}");
    }
    let record = polite.reaches(Phase::Succeeded).await;
    let (first_run, gave_up) = (&endings(&record)[..2], (Outcome::Disrupted, "PeerDisrupted"));
    assert!(first_run.contains(&killed) && first_run.contains(&gave_up), "{record:#?}");
}

#[tokio::test]
async fn a_pod_that_is_evicted_just_after_it_ended_does_not_run_again() {
    let cluster = Cluster::shared().await;
    let job = JobManifest::workers("quick", 4, "Never", "true");
    let job = job.annotation("slipway.dev/restart-scope", "replica").create(&cluster).await;
    let evict_on_exit = async |index| {
        let name = format!("quick-worker-{index}");
        let has_exited = |pod: Option<&slipway_tests::Pod>| {
            json!(pod)["status"]["containerStatuses"][0]["state"]["terminated"].is_object()
        };
        let exit = || kube::runtime::wait::await_condition(cluster.pods(), &name, has_exited);
        eventually("the program to exit", async || Ok(exit().await?)).await;
        cluster.pods().evict(&name, &EvictParams::default()).await.unwrap();
    };
    futures::future::join_all((0..4).map(evict_on_exit)).await;
    assert_eq!(
        endings(&job.reaches(Phase::Succeeded).await),
        [(Outcome::Succeeded, "Completed"); 4]
    );
}
