//! The history API, post-mortems, stalls and notifications.

mod addresses;
mod budgets;
mod deletion;
mod external;
mod notifications;
mod output;
mod post_mortems;
mod queries;
mod run_time;
mod slow;
mod tenants;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use serde_json::{Value, json};
use slipway_tests::{Cluster, http};

const KEY: [u8; 32] = [7; 32];

/// The token of a new account that may do `verbs` to `resources` in the cluster's namespace.
pub async fn account(cluster: &Cluster, name: &str, verbs: &str, resources: &str) -> String {
    let namespace = &cluster.namespace;
    for command in [
        format!("create serviceaccount {name}"),
        format!("create role {name} --verb={verbs} --resource={resources}"),
        format!("create rolebinding {name} --role={name} --serviceaccount={namespace}:{name}"),
    ] {
        cluster.kubectl(&Vec::from_iter(command.split(' '))).await.success();
    }
    cluster.kubectl(&["create", "token", name]).await.success().trim().to_owned()
}

/// A Notification of failures, whose URL and key are in a Secret that is labelled for `owner`.
async fn notify(cluster: &Cluster, name: &str, owner: &str, url: &str, mut spec: Value) {
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret",
        "metadata": {"name": name, "labels": {"slipway.dev/notification": owner}},
        "stringData": {"url": url, "key": format!("whsec_{}\n", BASE64_STANDARD.encode(KEY))},
    });
    spec["events"] = json!(["failed"]);
    spec["urlFrom"] = json!({"name": name, "key": "url"});
    spec["signingKeyFrom"] = json!({"name": name, "key": "key"});
    let notification = json!({
        "apiVersion": "slipway.dev/v1alpha1", "kind": "Notification",
        "metadata": {"name": name}, "spec": spec,
    });
    cluster.apply(&format!("{secret}\n{notification}")).await;
}

/// The body of a request, whose signature must be right.
#[track_caller]
fn verified([id, time, signature, body]: [&str; 4]) -> Value {
    let tag = BASE64_STANDARD.decode(signature.strip_prefix("v1,").unwrap()).unwrap();
    let key = hmac::Key::new(hmac::HMAC_SHA256, &KEY);
    hmac::verify(&key, format!("{id}.{time}.{body}").as_bytes(), &tag).expect("a right signature");
    serde_json::from_str(body).unwrap()
}

/// The status and the text of the server's answer.
async fn call(server: &str, token: &str, method: &str, path: &str) -> (u16, String) {
    let request = http().request(method.parse().unwrap(), format!("{server}/api/v1/{path}"));
    let reply = request.bearer_auth(token).send().await.unwrap();
    (reply.status().as_u16(), reply.text().await.unwrap())
}

/// The routes that show a job to those who may read its kind.
fn readings(namespace: &str, uid: &str) -> [String; 5] {
    [
        format!("jobs?namespace={namespace}"),
        format!("jobs/{uid}"),
        format!("jobs/{uid}/attempts"),
        format!("jobs/{uid}/events"),
        format!("events?namespace={namespace}&cursor=0&follow=false"),
    ]
}
