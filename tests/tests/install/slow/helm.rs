//! The chart's whole life on a real node: install, upgrade, uninstall, and install again.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, ensure};
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DynamicObject, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use slipway_client::Phase;
use slipway_tests::{JobManifest, LiveJob, Output, Private, Shape, eventually};

use super::{images, workloads};
use crate::history::{QUEUED_LIFE, add_queue, assert_published};
use crate::inbox::Inbox;
use crate::manual::{commands, shell};
use crate::tools::{CHART, SERVICES, helm, items};

const HOME: &str = "slipway-system";
const LASTING: &str = "until [ -e /tmp/done ]; do sleep 1; done";

struct Release(Private);

impl Release {
    async fn prepare() -> Self {
        let release = Self(Private::start(Shape::Node).await);
        images::provide(&release.0).await;
        release.kubectl("delete crds --all").await.success();
        release.kubectl("delete clusterroles -l app.kubernetes.io/name=slipway").await.success();
        release.kubectl(&format!("create namespace {HOME}")).await.success();
        let restricted = "pod-security.kubernetes.io/enforce=restricted";
        release.kubectl(&format!("label namespace/{HOME} {restricted}")).await.success();
        // The sandbox has no provisioner.
        for name in ["a", "b", "c"] {
            let path = release.0.access.dir.join(format!("volume-{name}"));
            std::fs::create_dir(&path).unwrap();
            std::fs::set_permissions(&path, PermissionsExt::from_mode(0o777)).unwrap();
            let spec = json!({"capacity": {"storage": "20Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": path}});
            let volume = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec});
            release.0.apply(&volume.to_string()).await;
        }
        release
    }

    async fn kubectl(&self, line: &str) -> Output {
        self.0.kubectl(&Vec::from_iter(["-n", HOME].into_iter().chain(line.split(' ')))).await
    }

    async fn helm(&self, line: &str) {
        let line = format!("{line} --namespace={HOME} --wait --timeout=10m");
        let ended = helm(&self.0, &Vec::from_iter(line.split(' '))).await;
        if let Err(error) = ended.ok() {
            panic!(
                "{error}\n{}\n{}",
                self.kubectl("get pods,events").await.stdout,
                self.logs().await
            );
        }
        eprintln!("{} helm {line}", jiff::Timestamp::now());
    }

    /// Runs the commands under a heading of the docs, for this release's namespace.
    async fn follow(&self, page: &str, heading: &str, variables: &str) {
        let script = commands(page, heading).replace("-n slipway ", &format!("-n {HOME} "));
        let script = script.replace("=slipway:", &format!("={HOME}:"));
        shell(&self.0, &self.0.access.dir, &format!("{variables}\n{script}")).await.success();
    }

    async fn logs(&self) -> String {
        let line = "logs -l app.kubernetes.io/name=slipway --prefix --tail=-1 --ignore-errors";
        self.kubectl(line).await.stdout
    }

    /// Without the addresses of the sandbox's own stores, which the release does not use.
    async fn doctor(&self) -> Output {
        // Inside, since it calls the registry by the address that pods use.
        let mut doctor = self.0.access.command_inside(slipway_tests::slipway_binary());
        doctor.arg("doctor").env_remove("SLIPWAY_NATS_URL").env_remove("SLIPWAY_DATABASE_URL");
        slipway_tests::run(doctor, "").await
    }

    /// No service has been refused anything, and the doctor agrees.
    async fn assert_healthy(&self) {
        let logs = self.logs().await;
        let refusals: Vec<_> = logs.lines().filter(|line| line.contains("forbidden")).collect();
        assert!(logs.contains("leading") && refusals.is_empty(), "{refusals:#?}");
        let doctor = self.doctor().await.success();
        for check in
            ["CRDs", "services", "rights", "limits", "webhook", "NATS", "Postgres", "backup"]
        {
            assert!(doctor.contains(&format!("ok    {check}")), "{doctor}");
        }
    }

    async fn consumer(&self) -> async_nats::Client {
        let (cluster, port) = (&self.0, self.0.sandbox.port().unwrap());
        let forward = ["-n", HOME, "port-forward", "service/slipway-nats", &format!("{port}:4222")];
        cluster
            .sandbox
            .spawn("port-forward", &cluster.command(cluster.access.kubectl(), &forward))
            .unwrap();
        let secret =
            Api::<Secret>::namespaced(cluster.client.clone(), HOME).get("slipway-passwords").await;
        let password =
            String::from_utf8(secret.unwrap().data.unwrap()["nats-consumer"].0.clone()).unwrap();
        let options =
            async_nats::ConnectOptions::with_user_and_password("consumer".into(), password);
        eventually("NATS", async || {
            Ok(options.clone().connect(format!("127.0.0.1:{port}")).await?)
        })
        .await
    }

    /// What `slipway ARGS` prints, through the server's Service.
    async fn through_server(&self, args: &[&str]) -> String {
        let address =
            self.kubectl("get service/slipway-server -o=jsonpath={.spec.clusterIP}").await;
        let mut command = self.0.access.command_inside(slipway_tests::slipway_binary());
        command.args(args).env("SLIPWAY_URL", format!("http://{}:8080", address.success()));
        slipway_tests::run(command, "").await.success()
    }

    async fn dry_run(&self, manifest: JobManifest) -> kube::Result<DynamicObject> {
        let api =
            Api::default_namespaced_with(self.0.client.clone(), &manifest.kind.api_resource());
        let options = PostParams { dry_run: true, ..PostParams::default() };
        api.create(&options, &serde_json::from_value(manifest.json).unwrap()).await
    }

    /// A good job is accepted and a bad one is refused, which takes a certificate that is trusted.
    async fn webhook_works(&self) -> Result<()> {
        self.dry_run(JobManifest::workers("good", 1, "Never", "true")).await.unwrap();
        let refused =
            self.dry_run(bad_job()).await.is_err_and(|it| it.to_string().contains("denied"));
        ensure!(refused, "a bad job got through");
        Ok(())
    }

    /// The CAs that the API server trusts.
    async fn authorities(&self) -> BTreeSet<String> {
        let api = Api::<ValidatingWebhookConfiguration>::all(self.0.client.clone());
        let webhook = api.get("slipway-webhook").await.unwrap().webhooks.unwrap().remove(0);
        let bundle = String::from_utf8(webhook.client_config.ca_bundle.unwrap().0).unwrap();
        bundle.split("-----BEGIN").skip(1).map(str::to_owned).collect()
    }

    async fn expiries(&self) -> Vec<i64> {
        let pods =
            self.kubectl("get pods -l slipway.dev/service=admission -o=name").await.success();
        let mut expiries = Vec::new();
        for pod in pods.lines().map(|pod| pod.trim_start_matches("pod/")) {
            let path = format!("/api/v1/namespaces/{HOME}/pods/{pod}:8080/proxy/metrics");
            let metrics = self.0.kubectl(&["get", "--raw", &path]).await.stdout;
            let name = "slipway_webhook_certificate_expiry_timestamp_seconds ";
            expiries.extend(
                metrics.lines().find_map(|line| line.strip_prefix(name)?.parse::<i64>().ok()),
            );
        }
        expiries
    }

    async fn finish(&self, job: &LiveJob) {
        for pod in job.pods().await.unwrap() {
            self.0.kubectl(&["exec", &pod.name_any(), "--", "touch", "/tmp/done"]).await;
        }
        job.reaches(Phase::Succeeded).await;
    }
}

fn bad_job() -> JobManifest {
    JobManifest::workers("bad", 1, "Never", "true").role("Nobody", 1, "Never", "true")
}

async fn pod_uids(job: &LiveJob) -> Vec<Option<String>> {
    job.pods().await.unwrap().iter().map(ResourceExt::uid).collect()
}

#[tokio::test]
async fn it_installs_upgrades_rotates_its_certificates_and_uninstalls() {
    let release = Release::prepare().await;
    release.helm(&format!("install slipway {CHART}")).await;
    release.webhook_works().await.unwrap();
    workloads::train_job_reports(&release.0).await;
    add_queue(&release.0, 3).await;
    let job = JobManifest::workers("lasting", 2, "Never", LASTING).create(&release.0).await;
    job.has_active(2).await;
    let pods = release.kubectl("get pods -l slipway.dev/service -o=json").await.success();
    let pods: serde_json::Value = serde_json::from_str(&pods).unwrap();
    assert_eq!(items(&pods["items"]).len(), 2 * SERVICES.len());
    release.assert_healthy().await;
    check_user_roles(&release).await;
    workloads::batch_job(&release.0, "batch", 1).await;
    release
        .0
        .kubectl(&["wait", "job/batch", "--for=condition=Complete", "--timeout=3m"])
        .await
        .success();
    let doctor = release.doctor().await.success();
    assert!(doctor.contains("ok    holding"), "{doctor}");

    let consumer = release.consumer().await;
    let inbox = Inbox::open(&release.0).await;
    upgrade_during(&release, &job, &consumer).await;
    inbox.hears_of(&job.uid).await;
    rotate_under_submissions(&release).await;
    workloads::build(&release.0, &consumer).await;
    workloads::mpi_job(&release.0).await;
    release.follow("tenants.md", "Secrets", &format!("TEAM={}", release.0.namespace)).await;
    workloads::ray_service(&release.0, &consumer).await;
    release.assert_healthy().await;
    crash_postgres(&release).await;
    back_up_and_restore(&release, &consumer).await;
    do_without_the_webhook(&release).await;
    uninstall_and_come_back_confined(&release).await;
}

async fn check_user_roles(release: &Release) {
    for role in ["view", "edit"] {
        release
            .0
            .kubectl(&["create", "rolebinding", role, "--clusterrole", role, "--user", role])
            .await
            .success();
    }
    for (question, allowed) in [
        ("--as=view list jaxjobs", true),
        ("--as=view create jaxjobs", false),
        ("--as=edit create jaxjobs", true),
        ("--as=edit update jaxjobs --subresource=status", false),
    ] {
        let question = Vec::from_iter(["auth", "can-i"].into_iter().chain(question.split(' ')));
        assert_eq!(release.0.kubectl(&question).await.code == Some(0), allowed, "{question:?}");
    }
}

async fn upgrade_during(release: &Release, lasting: &LiveJob, consumer: &async_nats::Client) {
    let list_pods =
        async || release.kubectl("get pods -l slipway.dev/service -o=name").await.success();
    let (before, old_pods, done) = (pod_uids(lasting).await, list_pods().await, Cell::new(false));
    let upgrade = async {
        let values =
            "disableIstioSidecar=true,webhook.certificateLifetime=75s,postgres.backup.keep=2";
        let builder = workloads::builder_values(&release.0);
        release.helm(&format!("upgrade slipway {CHART} --set={values},{builder}")).await;
        eventually("every old pod to go", async || {
            let pods = list_pods().await;
            ensure!(pods.lines().all(|pod| !old_pods.contains(pod)), "{pods}");
            Ok(())
        })
        .await;
        done.set(true);
    };
    let short_jobs = async {
        let mut jobs = Vec::new();
        while !done.get() {
            let name = format!("short-{}", jobs.len());
            jobs.push(JobManifest::workers(&name, 1, "Never", "sleep 1").create(&release.0).await);
            jobs[jobs.len() - 1].reaches(Phase::Succeeded).await;
        }
        jobs
    };
    let ((), jobs) = tokio::join!(upgrade, short_jobs);
    release.finish(lasting).await;
    assert_eq!(pod_uids(lasting).await, before);
    for job in jobs.iter().chain([lasting]) {
        assert_published(consumer, &job.uid, &QUEUED_LIFE).await;
    }
}

async fn rotate_under_submissions(release: &Release) {
    // Emptying the Secret starts over, now with the short lifetime.
    release.kubectl(r#"patch secret/slipway-webhook -p {"data":null}"#).await.success();
    let first = eventually("short-lived certificates", async || {
        let (expiries, soon) = (release.expiries().await, jiff::Timestamp::now().as_second() + 75);
        ensure!(expiries.len() == 2 && expiries.iter().all(|it| *it <= soon), "{expiries:?}");
        release.webhook_works().await?;
        Ok(expiries[0])
    })
    .await;
    let authorities = release.authorities().await;
    eventually("the first CAs to expire and go", async || {
        release.webhook_works().await.unwrap();
        ensure!(release.authorities().await.is_disjoint(&authorities));
        Ok(())
    })
    .await;
    release.webhook_works().await.unwrap();
    let expiries = release.expiries().await;
    assert!(expiries.len() == 2 && expiries.iter().all(|expiry| *expiry > first), "{expiries:?}");
}

/// As a lack of memory would, which leaves its lock file on the volume.
async fn crash_postgres(release: &Release) {
    let pod = async || {
        let pod = release.kubectl("get pod/slipway-postgres-0 -o=json").await.ok()?;
        anyhow::Ok(
            serde_json::from_str::<serde_json::Value>(&pod)?["status"]["containerStatuses"][0]
                .take(),
        )
    };
    let id = pod().await.unwrap()["containerID"].as_str().unwrap().replace("containerd://", "");
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    let is_its = |it: &std::fs::DirEntry| {
        std::fs::read_to_string(it.path().join("cgroup")).is_ok_and(|groups| groups.contains(&id))
    };
    let mut kill = std::process::Command::new("kill");
    kill.arg("-KILL").args(processes.filter(is_its).map(|process| process.file_name()));
    slipway_tests::run(kill, "").await;
    eventually("Postgres to come back", async || {
        let status = pod().await?;
        ensure!(status["restartCount"] == 1 && status["ready"] == true, "{status}");
        Ok(())
    })
    .await;
}

async fn back_up_and_restore(release: &Release, consumer: &async_nats::Client) {
    let in_postgres = async |script: &str| {
        let exec = ["-n", HOME, "exec", "slipway-postgres-0", "--", "sh", "-c", script];
        release.0.kubectl(&exec).await.success()
    };
    let shared_memory = in_postgres("df -k /dev/shm").await;
    assert!(shared_memory.contains(&format!(" {} ", 512 << 10)), "{shared_memory}");

    // Once it has left the cluster, only a dump can bring its record back.
    let job = JobManifest::workers("dumped", 1, "Never", "true").create(&release.0).await;
    job.reaches(Phase::Succeeded).await;
    release.0.slipway(&["delete", "dumped"]).await.success();
    assert_published(consumer, &job.uid, &[&QUEUED_LIFE[..], &["deleted"]].concat()).await;
    for _ in 0..3 {
        release.follow("on-call.md", "Making a backup", "").await;
    }
    let dumps = in_postgres("ls /backups").await;
    let [_, newest] = Vec::from_iter(dumps.lines())[..] else { panic!("{dumps}") };
    assert!(std::fs::read(release.0.access.dir.join(newest)).unwrap().starts_with(b"PGDMP"));
    let doctor = release.doctor().await;
    assert!(doctor.stdout.contains("ok    backup    the latest is from"), "{doctor:?}");

    in_postgres("psql -c 'DROP SCHEMA public CASCADE'").await;
    release.follow("on-call.md", "Restoring", &format!("DUMP={newest}")).await;
    let ready = "wait deployments --all --for=jsonpath={.status.readyReplicas}=2 --timeout=5m";
    release.kubectl(ready).await.success();
    let history = release.through_server(&["history", "-n", &release.0.namespace]).await;
    assert!(history.contains("dumped"), "{history}");
}

async fn do_without_the_webhook(release: &Release) {
    release.kubectl("scale deployment/slipway-admission --replicas=0").await.success();
    eventually("the webhook to be down", async || Ok(release.dry_run(bad_job()).await?)).await;
    assert_eq!(
        bad_job().create(&release.0).await.reaches(Phase::Failed).await.reason,
        "InvalidSpec"
    );

    release.kubectl("delete clusterrolebinding/slipway-server").await.success();
    release
        .kubectl("delete validatingadmissionpolicybinding/slipway-training-exec")
        .await
        .success();
    let everywhere =
        format!("--clusterrole=slipway-ray-secrets --serviceaccount={HOME}:slipway-ray");
    release.kubectl(&format!("create clusterrolebinding wide {everywhere}")).await.success();
    let doctor = release.doctor().await;
    release.kubectl("delete clusterrolebinding/wide").await.success();
    for said in [
        "FAIL  webhook",
        "slipway-admission has 0",
        "slipway-server lacks",
        "slipway-training-exec is not enforced",
        "slipway-ray may read every Secret",
    ] {
        assert!(doctor.code == Some(1) && doctor.stdout.contains(said), "{doctor:?}");
    }
    release.kubectl("scale deployment/slipway-admission --replicas=1").await.success();
}

async fn uninstall_and_come_back_confined(release: &Release) {
    let job = JobManifest::workers("survivor", 1, "Never", LASTING).create(&release.0).await;
    job.has_active(1).await;
    let before = pod_uids(&job).await;
    assert_eq!(job.pods().await.unwrap()[0].finalizers().len(), 1);
    workloads::batch_job(&release.0, "too-large", 4).await;
    let run = "run gated --image=busybox --restart=Never --labels=slipway.dev/queue=none -- true";
    release.0.kubectl(&Vec::from_iter(run.split(' '))).await.success();
    assert!(release.0.get("pod/gated").await.unwrap()["spec"]["schedulingGates"].is_array());
    release.helm("uninstall slipway").await;
    release.0.log_of_succeeded("gated").await;
    release
        .0
        .kubectl(&["wait", "job/too-large", "--for=condition=Complete", "--timeout=3m"])
        .await
        .success();
    assert_eq!(
        release.0.get("mutatingwebhookconfigurations").await.unwrap()["items"],
        serde_json::json!([])
    );
    assert_eq!(job.pods().await.unwrap()[0].finalizers().len(), 0);

    let namespace = &release.0.namespace;
    let values = format!(
        "namespaces={{{namespace},default}},training.dedicated={{JAXJob}},defaults.replicas=1"
    );
    release.helm(&format!("install slipway {CHART} --set={values}")).await;
    release.finish(&job).await;
    assert_eq!(pod_uids(&job).await, before);
    assert_published(&release.consumer().await, &job.uid, &QUEUED_LIFE).await;
    let history = release.through_server(&["history", "-n", namespace]).await;
    assert!(
        history.lines().any(|row| row.contains("lasting") && row.contains("Succeeded")),
        "{history}"
    );
    release.assert_healthy().await;
}
