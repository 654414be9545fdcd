//! Reads a report. The limits are upstream's, so that its clients can read what is stored.

use std::ops::RangeInclusive;

use axum::body::Body;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::Value;
use slipway_resources::training::trainer::{TrainerMetric, TrainerStatus};

use super::refusal::Refusal;

pub const MAX_BYTES: usize = 64 * 1024;
const MAX_METRICS: usize = 256;
const TEXT_LENGTHS: RangeInclusive<usize> = 1..=64;

pub async fn read(body: Body) -> Result<TrainerStatus, Refusal> {
    // The only other error is a broken connection, on which no answer arrives.
    let bytes = axum::body::to_bytes(body, MAX_BYTES).await.map_err(|_| Refusal::TooLarge)?;
    parse(&bytes).map_err(Refusal::Invalid)
}

fn parse(bytes: &[u8]) -> Result<TrainerStatus, String> {
    let body: Value =
        serde_json::from_slice(bytes).map_err(|error| format!("the body is not JSON: {error}"))?;
    let status = body.get("trainerStatus").filter(|status| status.is_object());
    let status = status.ok_or("trainerStatus: is required, and must be an object")?;
    let fields = || {
        Ok(TrainerStatus {
            last_updated_time: Some(Time(time(&status["lastUpdatedTime"])?)),
            progress_percentage: whole(status, "progressPercentage", 100)?,
            estimated_remaining_seconds: whole(status, "estimatedRemainingSeconds", i32::MAX)?,
            metrics: metrics(&status["metrics"])?,
        })
    };
    fields().map_err(|problem: String| format!("trainerStatus.{problem}"))
}

/// In whole seconds, as Kubernetes keeps times.
fn time(value: &Value) -> Result<Timestamp, &'static str> {
    let time = value.as_str().and_then(|text| text.parse::<Timestamp>().ok());
    let second = time.map(Timestamp::as_second).filter(|second| *second >= 0);
    second.and_then(|second| Timestamp::from_second(second).ok()).ok_or(
        "lastUpdatedTime: is required, and must be a time since 1970 such as 2026-01-31T12:00:00Z",
    )
}

/// Drops a fraction, since the SDK passes on whatever a training loop has computed.
fn whole(status: &Value, field: &str, max: i32) -> Result<Option<i32>, String> {
    let value = &status[field];
    match value.as_f64() {
        _ if value.is_null() => Ok(None),
        Some(number) if (0.0..=f64::from(max)).contains(&number) => Ok(Some(number as i32)),
        _ => Err(format!("{field}: must be a number from 0 to {max}")),
    }
}

fn metrics(value: &Value) -> Result<Vec<TrainerMetric>, String> {
    let list = match value {
        Value::Null => &[][..],
        Value::Array(list) if list.len() <= MAX_METRICS => list,
        _ => return Err(format!("metrics: must be a list of at most {MAX_METRICS}")),
    };
    let metric = |(index, metric): (usize, &Value)| {
        let text = |field| match metric[field].as_str() {
            Some(text) if is_printable(text) => Ok(text.to_owned()),
            _ => Err(format!(
                "metrics[{index}].{field}: must be a string of {} to {} printable characters",
                TEXT_LENGTHS.start(),
                TEXT_LENGTHS.end()
            )),
        };
        Ok(TrainerMetric { name: text("name")?, value: text("value")? })
    };
    list.iter().enumerate().map(metric).collect()
}

/// The text ends up on other people's terminals.
fn is_printable(text: &str) -> bool {
    TEXT_LENGTHS.contains(&text.chars().count()) && !text.contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with(field: &str, value: Value) -> Result<Value, String> {
        let mut status = json!({"lastUpdatedTime": "2026-03-01T10:00:00.123456+01:00"});
        status[field] = value;
        parse(json!({"trainerStatus": status}).to_string().as_bytes()).map(|it| json!(it))
    }

    #[test]
    fn a_report_is_stored_in_the_form_that_upstreams_clients_read() {
        let time = "2026-03-01T09:00:00Z";
        assert_eq!(with("later", json!(1)), Ok(json!({"lastUpdatedTime": time})));
        let stored = json!({"lastUpdatedTime": time, "progressPercentage": 33});
        assert_eq!(with("progressPercentage", json!(33.9)), Ok(stored));
        let most = json!(vec![json!({"name": "é".repeat(64), "value": "0.5"}); 256]);
        assert_eq!(with("metrics", most.clone()).unwrap()["metrics"], most);
    }

    #[test]
    fn an_error_names_its_field() {
        let metric = |value: Value| json!([{"name": "loss", "value": value}]);
        for (field, value, path) in [
            ("lastUpdatedTime", json!(null), ""),
            ("lastUpdatedTime", json!("2026-03-01T10:00:00"), ""),
            ("lastUpdatedTime", json!("0000-01-01T00:00:00Z"), ""),
            ("progressPercentage", json!(101), ""),
            ("progressPercentage", json!("50"), ""),
            ("estimatedRemainingSeconds", json!(-1), ""),
            ("estimatedRemainingSeconds", json!(1_u64 << 31), ""),
            ("metrics", json!({"loss": "1"}), ""),
            ("metrics", json!(vec![json!({"name": "a", "value": "b"}); 257]), ""),
            ("metrics", json!([1]), "[0].name"),
            ("metrics", metric(json!(0.5)), "[0].value"),
            ("metrics", metric(json!("")), "[0].value"),
            ("metrics", metric(json!("1".repeat(65))), "[0].value"),
            ("metrics", metric(json!("\u{1b}[2J")), "[0].value"),
        ] {
            let error = with(field, value).unwrap_err();
            assert!(error.starts_with(&format!("trainerStatus.{field}{path}: ")), "{error}");
        }
        for body in ["{}", "[]", r#"{"trainerStatus": 1}"#] {
            assert!(parse(body.as_bytes()).unwrap_err().starts_with("trainerStatus: "));
        }
        assert!(parse(&[b'['; 5000]).unwrap_err().starts_with("the body is not JSON"));
    }

    #[tokio::test]
    async fn a_body_past_the_limit_is_refused() {
        let report = r#"{"trainerStatus": {"lastUpdatedTime": "2026-03-01T10:00:00Z"}}"#;
        let padded = |bytes| Body::from(report.to_owned() + &" ".repeat(bytes - report.len()));
        assert!(read(padded(MAX_BYTES)).await.is_ok());
        assert_eq!(read(padded(MAX_BYTES + 1)).await, Err(Refusal::TooLarge));
    }
}
