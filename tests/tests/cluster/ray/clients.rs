//! Three programs that call KubeRay's API, behind one interface.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use slipway_tests::{Cluster, Output, run};

/// A gRPC code, and the message.
pub type Refusal = (i32, String);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    Grpcurl,
    Python,
    Curl,
}

#[derive(Clone)]
pub struct Client {
    pub program: Program,
    /// The value of the `Authorization` header.
    authorization: String,
    url: String,
    tools: PathBuf,
}

impl Client {
    /// It calls as a cluster administrator.
    pub async fn new(cluster: &Cluster, program: Program) -> Self {
        let tools = slipway_sandbox::grpc_clients().await.unwrap().join("bin");
        let (url, token) = (cluster.access.url.clone(), &cluster.access.token);
        Self { program, authorization: format!("Bearer {token}"), url, tools }
    }

    pub async fn curl(cluster: &Cluster) -> Self {
        Self::new(cluster, Program::Curl).await
    }

    pub fn sending(&self, authorization: &str) -> Self {
        Self { authorization: authorization.trim().to_owned(), ..self.clone() }
    }

    pub async fn ok(&self, method: &str, request: Value) -> Value {
        let answer = self.call(method, request).await;
        answer.unwrap_or_else(|refusal| panic!("{method} by {:?}: {refusal:?}", self.program))
    }

    pub async fn call(&self, method: &str, request: Value) -> Result<Value, Refusal> {
        let service = if method.contains("Template") { "ComputeTemplate" } else { "RayServe" };
        let (name, address) =
            (format!("proto.{service}Service/{method}"), &self.url["http://".len()..]);
        let input = request.to_string();
        let output = match self.program {
            Program::Curl => return self.call_rest(method, &request).await,
            Program::Grpcurl => {
                let header = format!("authorization: {}", self.authorization);
                self.run(
                    "grpcurl",
                    &["-plaintext", "-H", &header, "-d", "@", address, &name],
                    &input,
                )
                .await
            }
            Program::Python => {
                let root = env!("CARGO_MANIFEST_DIR");
                // It may name a folder with KubeRay's own files.
                let protos = std::env::var("SLIPWAY_TEST_RAY_PROTOS");
                let protos = protos.unwrap_or(format!("{root}/../crates/ray-api/proto"));
                let script = format!("{root}/tests/cluster/ray/call.py");
                self.run("python", &[&script, &protos, address, &name, &self.authorization], &input)
                    .await
            }
        };
        match output.code {
            Some(code @ 65..) => Err((code - 64, output.stderr)),
            _ => Ok(serde_json::from_str(&output.success()).unwrap()),
        }
    }

    async fn call_rest(&self, method: &str, request: &Value) -> Result<Value, Refusal> {
        let text = |field: &str| request[field].as_str().unwrap_or_default();
        let (kind, body) = match method.contains("Template") {
            true => ("compute_templates", &request["computeTemplate"]),
            false => ("services", &request["service"]),
        };
        let all = format!("namespaces/{}/{kind}", text("namespace"));
        let one = format!("{all}/{}", text("name"));
        let paging = format!(
            "?pageToken={}&pageSize={}",
            text("pageToken"),
            request["pageSize"].as_i64().unwrap_or(0)
        );
        let (verb, path) = match &method[..3] {
            "Cre" => ("POST", all),
            "Upd" => ("PUT", one),
            "Get" => ("GET", one),
            "Del" => ("DELETE", one),
            _ if method.starts_with("ListAll") => ("GET", format!("{kind}{paging}")),
            _ => ("GET", all + &paging),
        };
        self.rest(verb, &path, &if body.is_null() { String::new() } else { body.to_string() }).await
    }

    /// Calls a path below `/apis/v1`, and checks that the HTTP status goes with the code.
    pub async fn rest(&self, verb: &str, path: &str, body: &str) -> Result<Value, Refusal> {
        let (url, header) = (
            format!("{}/apis/v1/{path}", self.url),
            format!("Authorization: {}", self.authorization),
        );
        let mut args =
            vec!["-sS", "--noproxy", "*", "-w", "\n%{http_code}", "-X", verb, "-H", &header, &url];
        args.extend(["-d", "@-"].iter().filter(|_| !body.is_empty()));
        let output = self.run("curl", &args, body).await.success();
        let (answer, status) = output.rsplit_once('\n').unwrap();
        let answer: Value = serde_json::from_str(answer).unwrap();
        if status == "200" {
            return Ok(answer);
        }
        let code = answer["code"].as_i64().unwrap() as i32;
        let known =
            [(3, "400"), (5, "404"), (6, "409"), (7, "403"), (9, "400"), (12, "501"), (16, "401")];
        assert!(
            known.contains(&(code, status)) && answer.as_object().unwrap().len() == 2,
            "{output}"
        );
        Err((code, answer["message"].as_str().unwrap().to_owned()))
    }

    async fn run(&self, program: &str, args: &[&str], input: &str) -> Output {
        let mut command = Command::new(self.tools.join(program));
        command.args(args);
        run(command, input).await
    }
}
