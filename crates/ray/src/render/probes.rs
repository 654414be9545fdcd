//! The Ray container's probes, where the user has set none.

use serde_json::{Value, json};

use super::ParsedCluster;
use super::start::{self, Params};

pub const AGENT_PORT_FLAG: &str = "dashboard-agent-listen-port";
pub const AGENT_PORT: u16 = 52365;

impl ParsedCluster<'_> {
    pub(super) fn add_probes(&self, ray: &mut Value, is_head: bool, params: &Params, serve: u16) {
        let timeout = if is_head { 5 } else { 2 };
        let probe = |mut check: Value, delay: u32, failures: u32| {
            let timing = json!({
                "initialDelaySeconds": delay,
                "periodSeconds": 5,
                "timeoutSeconds": timeout,
                "successThreshold": 1,
                "failureThreshold": failures,
            });
            crate::json::extend(&mut check, timing);
            check
        };
        let node = self.node_check(is_head, params, timeout);
        // A head must be ready before Serve can start. A worker is ready when it can take requests.
        let readiness = match !is_head && self.is_for_service() {
            true => probe(get(serve, "/-/healthz"), 10, 1),
            false => probe(node.clone(), 10, 10),
        };
        let liveness = probe(node, 30, 120);
        for (field, probe) in [("livenessProbe", liveness), ("readinessProbe", readiness)] {
            if ray[field].is_null() {
                ray[field] = probe;
            }
        }
    }

    fn node_check(&self, is_head: bool, params: &Params, timeout: u32) -> Value {
        let agent = start::port(params, AGENT_PORT_FLAG, AGENT_PORT);
        if self.spec.has_ray(2, 53) {
            return get(agent, "/api/healthz");
        }
        let wget = |port, path| {
            let url = format!("http://localhost:{port}{path}");
            format!("wget --tries 1 -T {timeout} -q -O- {url} | grep success")
        };
        let mut checks = vec![wget(agent, "/api/local_raylet_healthz")];
        checks.extend(is_head.then(|| wget(self.dashboard_port(), "/api/gcs_healthz")));
        json!({"exec": {"command": ["bash", "-c", checks.join(" && ")]}})
    }
}

fn get(port: u16, path: &str) -> Value {
    json!({"httpGet": {"port": port, "path": path}})
}
