//! The chart's backups of the bundled Postgres.

use k8s_openapi::api::batch::v1::CronJob;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::{Finding, Findings, Install};
use crate::connection::Cluster;

const SELECTOR: &str = "app.kubernetes.io/name=slipway,app.kubernetes.io/component=backup";

pub async fn check(cluster: &Cluster, install: &Install) -> Findings {
    let Some(service) = install.0.first() else { return Ok(Vec::new()) };
    let api = Api::<CronJob>::namespaced(cluster.client.clone(), &service.namespace);
    Ok(api.list(&ListParams::default().labels(SELECTOR)).await?.iter().map(finding).collect())
}

fn finding(backup: &CronJob) -> Finding {
    let status = backup.status.clone().unwrap_or_default();
    let namespace = backup.namespace().unwrap_or_default();
    let latest = match &status.last_successful_time {
        Some(time) => format!("the latest is from {}", time.0),
        None => "there is none yet".to_owned(),
    };
    let is_running = status.active.is_some_and(|jobs| !jobs.is_empty());
    if backup.spec.as_ref().is_some_and(|spec| spec.suspend == Some(true)) {
        let remedy = format!("Unset `suspend` in the CronJob {}.", backup.name_any());
        Finding::warning(format!("suspended; {latest}"), remedy)
    } else if !is_running && status.last_schedule_time > status.last_successful_time {
        let remedy = format!("See `kubectl -n {namespace} describe jobs,pods -l {SELECTOR}`.");
        Finding::failure(format!("the last run failed; {latest}"), remedy)
    } else {
        Finding::ok(latest)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn finding_for(suspend: bool, status: &Value) -> Finding {
        let spec = json!({"schedule": "@daily", "jobTemplate": {}, "suspend": suspend});
        finding(
            &serde_json::from_value(json!({"metadata": {}, "spec": spec, "status": status}))
                .unwrap(),
        )
    }

    #[test]
    fn a_run_that_has_ended_without_a_backup_is_a_failure() {
        let (early, late) = ("2026-01-01T03:17:00Z", "2026-01-02T03:17:00Z");
        for (status, has_failed) in [
            (json!({}), false),
            (json!({"lastScheduleTime": early, "lastSuccessfulTime": late}), false),
            (json!({"lastScheduleTime": late, "lastSuccessfulTime": early, "active": [{}]}), false),
            (json!({"lastScheduleTime": late, "lastSuccessfulTime": early}), true),
            (json!({"lastScheduleTime": late}), true),
        ] {
            assert_eq!(
                matches!(finding_for(false, &status), Finding::Failure(..)),
                has_failed,
                "{status}"
            );
        }
        assert!(matches!(finding_for(true, &json!({})), Finding::Warning(..)));
    }
}
