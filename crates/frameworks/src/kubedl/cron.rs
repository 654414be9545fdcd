//! `cronPolicy`: the job runs once itself, and then again on a schedule as copies that it owns.

use chrono::{DateTime, Utc};
use croner::parser::{CronParser, Seconds, Year};
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use slipway_resources::problem::Problems;

use crate::job::Job;
use crate::read::Field;

/// On each scheduled run: the name of the job that holds the schedule.
pub const CRON_NAME_LABEL: &str = "kubedl.io/cron-name";
/// A dash and the Unix time.
pub(crate) const RUN_SUFFIX_LENGTH: usize = 11;

#[derive(Debug)]
pub struct Cron {
    schedule: Schedule,
    pub concurrency: Concurrency,
    pub suspend: bool,
    /// No run starts after it.
    pub deadline: Option<Timestamp>,
    /// How many finished runs are kept. `None` keeps all.
    pub history_limit: Option<u32>,
}

/// What a run does if an earlier one has not finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Concurrency {
    Allow,
    Forbid,
    Replace,
}

#[derive(Debug)]
enum Schedule {
    Every(SignedDuration),
    Pattern(Box<croner::Cron>, TimeZone),
}

pub(super) fn read(policy: &Field, problems: &mut Problems) -> Option<Cron> {
    let choices = [
        ("Allow", Concurrency::Allow),
        ("Forbid", Concurrency::Forbid),
        ("Replace", Concurrency::Replace),
    ];
    let concurrency = policy.get("concurrencyPolicy").choice(&choices, problems);
    let history_limit = policy.get("historyLimit").count(problems);
    let deadline = policy.get("deadline");
    let end = deadline.text().and_then(|text| text.parse().ok());
    if deadline.text().is_some() && end.is_none() {
        deadline.refuse(problems, "is not a time such as 2030-01-31T12:00:00Z");
    }
    let field = policy.get("schedule");
    let text = field.required_text(problems)?;
    let schedule = Schedule::parse(text)
        .map_err(|why| field.refuse(problems, format!("{text:?} is not a cron schedule: {why}")));
    Some(Cron {
        schedule: schedule.ok()?,
        concurrency: concurrency.unwrap_or(Concurrency::Allow),
        suspend: policy.get("suspend").flag() == Some(true),
        deadline: end,
        history_limit,
    })
}

impl Schedule {
    fn parse(text: &str) -> Result<Self, String> {
        let zoned = text.strip_prefix("CRON_TZ=").or_else(|| text.strip_prefix("TZ="));
        let (zone, text) = match zoned.and_then(|rest| rest.split_once(' ')) {
            Some((zone, rest)) => (TimeZone::get(zone).map_err(|error| error.to_string())?, rest),
            None => (TimeZone::UTC, text),
        };
        if let Some(period) = text.trim().strip_prefix("@every ") {
            let period: SignedDuration = period.trim().parse().map_err(|e| format!("{e}"))?;
            return Ok(Self::Every(SignedDuration::from_secs(period.as_secs().max(1))));
        }
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed);
        // KubeDL reads `5/10` as `5-59/10`.
        let pattern =
            parser.sloppy_ranges(true).build().parse(&text.replace("@midnight", "@daily"));
        Ok(Self::Pattern(Box::new(pattern.map_err(|error| error.to_string())?), zone))
    }
}

impl Cron {
    /// The first time on the schedule after `time`, if there is one before the deadline.
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let next = match &self.schedule {
            Schedule::Every(period) => time.checked_add(*period).ok()?,
            Schedule::Pattern(pattern, zone) => {
                let mut wall = wall_clock(time, zone)?;
                // When daylight saving ends, a later wall-clock time can be an earlier instant.
                loop {
                    wall = pattern.find_next_occurrence(&wall, false).ok()?;
                    let next = instant(wall, zone)?;
                    if next > time {
                        break next;
                    }
                }
            }
        };
        self.deadline.is_none_or(|deadline| next <= deadline).then_some(next)
    }

    /// The latest scheduled time in `(after, now]`. Earlier missed runs are skipped.
    pub fn latest_due(&self, after: Timestamp, now: Timestamp) -> Option<Timestamp> {
        if self.deadline.is_some_and(|deadline| now > deadline) {
            return None;
        }
        let first = self.next_after(after).filter(|first| *first <= now)?;
        let latest = match &self.schedule {
            Schedule::Every(period) => {
                let late = now.duration_since(first).as_secs();
                Some(first + SignedDuration::from_secs(late - late % period.as_secs()))
            }
            Schedule::Pattern(pattern, zone) => wall_clock(now, zone).and_then(|wall| {
                instant(pattern.find_previous_occurrence(&wall, true).ok()?, zone)
            }),
        };
        Some(latest.filter(|latest| (first..=now).contains(latest)).unwrap_or(first))
    }
}

/// What clocks in `zone` read at `time`, as a UTC time for the pattern to match.
fn wall_clock(time: Timestamp, zone: &TimeZone) -> Option<DateTime<Utc>> {
    DateTime::from_timestamp(time.as_second() + i64::from(zone.to_offset(time).seconds()), 0)
}

fn instant(wall: DateTime<Utc>, zone: &TimeZone) -> Option<Timestamp> {
    zone.to_timestamp(Offset::UTC.to_datetime(Timestamp::from_second(wall.timestamp()).ok()?)).ok()
}

impl Job {
    /// The run for one time on the schedule: a copy of `manifest`, the job's own, with no schedule.
    pub fn scheduled_run(&self, manifest: &Value, time: Timestamp) -> Value {
        let mut run = json!({
            "apiVersion": self.kind.api_version(),
            "kind": self.kind.kind(),
            "metadata": {"labels": manifest["metadata"]["labels"]},
            "spec": manifest["spec"],
        });
        for policy in ["/spec", "/spec/runPolicy", "/spec/RunPolicy"] {
            run.pointer_mut(policy).and_then(Value::as_object_mut).map(|p| p.remove("cronPolicy"));
        }
        let metadata = &mut run["metadata"];
        self.set_owned_metadata(metadata, &format!("{}-{}", self.name, time.as_second()));
        metadata["labels"][CRON_NAME_LABEL] = json!(self.name);
        // The schedule has waited for the predecessor, which may be long gone by the time of a run.
        let is_copied =
            |key: &str| !key.starts_with("kubectl.") && key != slipway_resources::after::AFTER;
        for (key, value) in self.annotations.iter().filter(|(key, _)| is_copied(key)) {
            metadata["annotations"][key] = json!(value);
        }
        run
    }
}
