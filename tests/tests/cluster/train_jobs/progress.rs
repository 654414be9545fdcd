//! Who may report a TrainJob's progress, and what the endpoint stores. No pod runs: the test takes
//! what a kubelet would give one.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_tests::{Cluster, Private, Service, Shape, eventually};

use super::{find, manifest};

const NAME: &str = "slipway-webhook";

/// `admission` with certificates of its own making, and `training` to hand out their CAs.
struct Rig {
    cluster: Private,
    address: SocketAddr,
    _services: [Service; 2],
}

impl Rig {
    async fn start(certificate_lifetime: &str) -> Self {
        let cluster = Private::start(Shape::ApiOnly).await;
        let webhook = json!({
            "name": "validate.slipway.dev", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": {"service": {"name": NAME, "namespace": "default"}},
        });
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": NAME}, "webhooks": [webhook],
        });
        cluster.apply(&configuration.to_string()).await;
        cluster.kubectl(&["create", "secret", "generic", NAME, "-n", "default"]).await.success();
        cluster.kubectl(&["create", "serviceaccount", "default"]).await.success();

        let address = SocketAddr::from(([127, 0, 0, 1], cluster.sandbox.port().unwrap()));
        let listen = format!("--webhook-listen={address}");
        let flags =
            [&listen, "--webhook-name", NAME, "--webhook-cert-lifetime", certificate_lifetime];
        let admission = cluster.serve("admission", &flags).await;
        let url = format!("--progress-url=https://{NAME}.default.svc:{}", address.port());
        let flags = ["--kinds=TrainJob", &url, "--progress-ca-from", NAME];
        let training = cluster.serve("training", &flags).await;
        Self { cluster, address, _services: [admission, training] }
    }

    /// Creates a job, and returns what its pod has to report with.
    async fn job(&self, name: &str) -> Reporter<'_> {
        let cluster = &self.cluster;
        let runtime = "clustertrainingruntime/torch-distributed";
        eventually("the shipped runtimes", async || cluster.get(runtime).await).await;
        cluster.apply(&manifest(name, "torch-distributed", json!({})).to_string()).await;
        let pod = format!("{name}-node-0-0");
        let found = eventually("its pod", async || cluster.get(&format!("pod/{pod}")).await).await;
        let spec = &found["spec"];
        let named = |list: &Value, name: &str| {
            list.as_array().unwrap().iter().find(|it| it["name"] == name).unwrap().clone()
        };
        let url = named(&spec["containers"][0]["env"], "KUBEFLOW_TRAINER_SERVER_URL");
        let sources = &named(&spec["volumes"], "kubeflow-trainer-token")["projected"]["sources"];
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let audience = text(&sources[0]["serviceAccountToken"]["audience"]);
        Reporter {
            rig: self,
            url: text(&url["value"]),
            config_map: format!("configmap/{}", text(&sources[1]["configMap"]["name"])),
            token: token(cluster, &audience, Some(&pod)).await,
            audience,
        }
    }

    async fn stored(&self, job: &str) -> Value {
        self.cluster.get(&format!("trainjob/{job}")).await.unwrap()["status"]["trainerStatus"]
            .take()
    }
}

async fn token(cluster: &Cluster, audience: &str, pod: Option<&str>) -> String {
    let mut args = vec!["create", "token", "default", "--audience", audience];
    args.extend(pod.iter().flat_map(|pod| ["--bound-object-kind=Pod", "--bound-object-name", pod]));
    cluster.kubectl(&args).await.success().trim().to_owned()
}

struct Reporter<'a> {
    rig: &'a Rig,
    url: String,
    audience: String,
    token: String,
    config_map: String,
}

impl Reporter<'_> {
    async fn authorities(&self) -> String {
        let config_map = self.rig.cluster.get(&self.config_map).await.unwrap();
        config_map["data"]["ca.crt"].as_str().unwrap().to_owned()
    }

    /// A client that trusts only these.
    fn client(&self, authorities: &str) -> reqwest::Client {
        let authorities = reqwest::Certificate::from_pem_bundle(authorities.as_bytes()).unwrap();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only(authorities);
        client.resolve(&format!("{NAME}.default.svc"), self.rig.address).build().unwrap()
    }

    /// Returns the status code and the message.
    async fn post(&self, client: &reqwest::Client, token: &str, fields: Value) -> Result<Answer> {
        let mut status = fields;
        status["lastUpdatedTime"] = "2026-03-01T10:00:00.5+00:00".into();
        let request = client.post(&self.url).bearer_auth(token);
        let answer = request.json(&json!({"trainerStatus": status})).send().await?;
        let code = answer.status().as_u16();
        Ok((code, answer.json::<Value>().await?["message"].as_str().unwrap_or_default().to_owned()))
    }
}

type Answer = (u16, String);

fn percent(value: u32) -> Value {
    json!({"progressPercentage": value})
}

#[tokio::test]
async fn only_its_own_pods_report_for_a_job_and_only_until_it_ends() {
    let rig = Rig::start("1h").await;
    let (cluster, job, other) = (&rig.cluster, rig.job("job").await, rig.job("other").await);
    let client = job.client(&job.authorities().await);
    let post = async |token: &str, fields| job.post(&client, token, fields).await.unwrap();

    let metrics = json!({"metrics": [{"name": "loss", "value": "0.5"}]});
    assert_eq!(post(&job.token, metrics.clone()).await.0, 200);
    assert_eq!(rig.stored("job").await["metrics"], metrics["metrics"]);
    assert_eq!(post(&job.token, percent(30)).await.0, 200);
    let expected = json!({"lastUpdatedTime": "2026-03-01T10:00:00Z", "progressPercentage": 30});
    assert_eq!(rig.stored("job").await, expected);

    for (whose, token, code) in [
        ("nobody's", String::new(), 401),
        ("an administrator's", cluster.access.token.clone(), 401),
        ("another job's", other.token.clone(), 401),
        ("no pod's", token(cluster, &job.audience, None).await, 403),
        ("a neighbour's", token(cluster, &job.audience, Some("other-node-0-0")).await, 403),
    ] {
        // More than the job's allowance, which they must not use up.
        for _ in 0..12 {
            assert_eq!(post(&token, percent(1)).await.0, code, "{whose} token");
        }
    }
    let problem = "trainerStatus.progressPercentage: must be a number from 0 to 100";
    assert_eq!(post(&job.token, percent(101)).await, (422, problem.to_owned()));
    assert_eq!(post(&job.token, json!({"padding": " ".repeat(64 * 1024)})).await.0, 413);
    assert_eq!(rig.stored("job").await, expected);

    let flood = futures::future::join_all((0..100).map(|_| post(&job.token, percent(30)))).await;
    let count = |code| flood.iter().filter(|answer| answer.0 == code).count();
    assert!((1..=15).contains(&count(200)) && count(429) > 0, "{flood:?}");
    assert_eq!(other.post(&client, &other.token, percent(5)).await.unwrap().0, 200);

    let exit = json!({"name": "node", "state": {"terminated": {"exitCode": 0}}});
    let end = json!({"status": {"phase": "Succeeded", "containerStatuses": [exit]}}).to_string();
    let patch = ["patch", "pod/job-node-0-0", "--subresource=status", "--type=merge", "-p", &end];
    cluster.kubectl(&patch).await.success();
    find(cluster, "job").await.reaches(Phase::Succeeded).await;
    eventually("a late report to be refused", async || {
        let answer = post(&job.token, percent(99)).await;
        ensure!(answer.0 == 409, "{answer:?}");
        Ok(())
    })
    .await;
    assert_eq!(rig.stored("job").await, expected);

    // With no garbage collector, the pod outlives its job, and its token stays valid.
    cluster.kubectl(&["delete", "trainjob/other"]).await.success();
    cluster.apply(&manifest("other", "torch-distributed", json!({})).to_string()).await;
    assert_eq!(other.post(&client, &other.token, percent(5)).await.unwrap().0, 403);
}

mod slow {
    use super::*;

    #[tokio::test]
    async fn a_job_that_outlives_its_first_certificate_authority_still_reports() {
        let rig = Rig::start("30s").await;
        let job = rig.job("job").await;
        let first = job.authorities().await;
        eventually("the first certificates to be retired", async || {
            let present = job.client(&job.authorities().await);
            let (code, message) = job.post(&present, &job.token, percent(1)).await.unwrap();
            assert!([200, 429].contains(&code), "{code}: {message}");
            ensure!(job.post(&job.client(&first), "", percent(1)).await.is_err(), "they still do");
            Ok(())
        })
        .await;
        eventually("a report to be stored", async || {
            let present = job.client(&job.authorities().await);
            ensure!(job.post(&present, &job.token, percent(2)).await?.0 == 200, "it is refused");
            Ok(())
        })
        .await;
        assert_eq!(rig.stored("job").await["progressPercentage"], 2);
    }
}
