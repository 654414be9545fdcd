//! Starting, stopping and watching a service.

use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
    trace_service_server::{TraceService, TraceServiceServer},
};
use serde_json::Value;
use slipway_tests::{Private, Shape, Signal, Store, eventually};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tonic::transport::{Server, server::TcpIncoming};

use super::rig::{LIFE, Rig, probe};

#[tokio::test]
async fn a_service_starts_and_stops_cleanly_with_or_without_its_stores() {
    let mut cluster = Private::start(Shape::ApiOnly).await;
    for store in [Store::Nats, Store::Postgres] {
        cluster.sandbox.stop_store(store).await;
    }
    let refused = cluster.slipway(&["migrate"]).await;
    assert_eq!(refused.code, Some(1));
    assert!(refused.stderr.contains("Postgres at postgres://127.0.0.1"), "{refused:?}");

    let [impatient, patient] =
        ["status", "all"].map(|name| cluster.sandbox.serve(name, &[]).unwrap());
    for service in [&impatient, &patient] {
        let (status, why) = eventually("an answer", async || probe(service, "/readyz").await).await;
        assert_eq!(status, 503);
        assert!(why.contains("NATS at") && why.contains("Postgres at"), "{why}");
    }
    assert!(impatient.stop(Signal::TERM).await.success());

    for store in [Store::Nats, Store::Postgres] {
        cluster.sandbox.start_store(store).await.unwrap();
    }
    cluster.slipway(&["migrate"]).await.success();
    patient.ready().await.unwrap();
    assert!(patient.stop(Signal::TERM).await.success());
}

/// Passes on the trace id of each span that it gets.
struct Collector(UnboundedSender<Vec<u8>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportTraceServiceResponse>> {
        let scopes = request.into_inner().resource_spans.into_iter().flat_map(|r| r.scope_spans);
        for span in scopes.flat_map(|scope| scope.spans) {
            self.0.send(span.trace_id).unwrap();
        }
        Ok(tonic::Response::new(ExportTraceServiceResponse::default()))
    }
}

#[tokio::test]
async fn traces_and_logs_carry_the_jobs_uid() {
    let (spans, mut received) = unbounded_channel();
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let endpoint = format!("http://{}", incoming.local_addr().unwrap());
    let collector = TraceServiceServer::new(Collector(spans));
    tokio::spawn(Server::builder().serve_with_incoming(collector, incoming));
    let rig = Rig::start().await;
    rig.status.stop(Signal::TERM).await;
    let status = rig.cluster.serve("status", &["--otlp-endpoint", &endpoint]).await;

    let job = rig.job("a", &LIFE);
    rig.store(&job).await;
    // A clean stop sends the spans that are still buffered.
    assert!(status.stop(Signal::TERM).await.success());
    let uid: uuid::Uuid = job.object.uid.parse().unwrap();
    assert_eq!(received.try_recv().unwrap(), uid.as_bytes());
    let log = std::fs::read_to_string(status.log()).unwrap();
    let mut lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert!(lines.any(|line| line["span"]["trace_id"] == uid.simple().to_string()), "{log}");
}
