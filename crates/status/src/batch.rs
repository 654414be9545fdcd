//! One batch of messages, folded into history in one transaction.

use std::collections::{BTreeSet, HashMap};

use slipway_messages::event::{Event, transition_id};
use slipway_messages::internal::{Inventory, Report, Stored};
use slipway_store::{NewEvent, Record, Result, Store, Writer};

use crate::fold::{self, Update};
use crate::input::Input;

/// The events and confirmations to publish once a batch is committed.
#[derive(Default)]
pub struct Written {
    pub events: Vec<Event>,
    pub stored: Vec<Stored>,
}

pub async fn write(store: &Store, inputs: &[&Input]) -> Result<Written> {
    let uids: BTreeSet<_> = inputs.iter().filter_map(|input| input.uid()).collect();
    let uids = Vec::from_iter(uids);
    let mut writer = store.writer().await?;
    let mut records = writer.records(&uids).await?;
    let unknown = Vec::from_iter(uids.iter().copied().filter(|uid| !records.contains_key(*uid)));
    let erased = writer.erased(&unknown).await?;

    let mut reports = Vec::new();
    let mut manifests = Vec::new();
    let mut inventories = Vec::new();
    let mut tails = Vec::new();
    let mut code = Vec::new();
    for input in inputs.iter().filter(|input| input.uid().is_none_or(|uid| !erased.contains(uid))) {
        match input {
            Input::Report(report) => reports.push(&**report),
            Input::Manifest(manifest) => manifests.push(manifest),
            Input::Log(tail) => tails.push(tail),
            Input::Code(part) => code.push(part),
            Input::Inventory(inventory) => inventories.push(inventory),
        }
    }
    let mut events = apply_reports(&mut writer, &mut records, &reports).await?;
    // Last, so that no job is marked as deleted while a report about it waits in the same batch.
    for inventory in inventories {
        events.extend(apply_inventory(&mut writer, &mut records, inventory).await?);
    }
    let outgoing = events.iter().map(NewEvent::try_from).collect::<Result<Vec<_>>>()?;
    writer.add_events(&outgoing).await?;
    writer.put_manifests(&manifests).await?;
    writer.add_logs(&tails).await?;
    writer.add_code(&code).await?;
    let newcomers = unknown.into_iter().filter(|uid| !erased.contains(*uid));
    let newcomers = Vec::from_iter(newcomers.map(|uid| (uid, records.contains_key(uid))));
    writer.track_unreported(&newcomers).await?;
    let generations = writer.manifest_generations(&uids).await?;
    writer.commit().await?;

    let stored = uids.into_iter().map(|uid| {
        let record = records.get(uid);
        let mut stored = Stored {
            uid: uid.to_owned(),
            version: record.map(|record| record.version),
            manifest_generation: generations.get(uid).copied(),
            deleted: record.map_or(erased.contains(uid), |it| it.job.deleted_at.is_some()),
            logs: Vec::new(),
        };
        // A message that was too old to store is confirmed too, or its sender would repeat it for
        // ever.
        for input in inputs.iter().filter(|input| input.uid() == Some(uid)) {
            match input {
                Input::Report(it) => stored.version = stored.version.max(Some(it.version)),
                Input::Manifest(it) => {
                    stored.manifest_generation =
                        stored.manifest_generation.max(Some(it.generation));
                }
                Input::Log(tail) => stored.logs.push(tail.key()),
                Input::Code(part) => stored.logs.push(part.key()),
                Input::Inventory(_) => {}
            }
        }
        stored
    });
    Ok(Written { events, stored: stored.collect() })
}

async fn apply_reports(
    writer: &mut Writer<'_>,
    records: &mut HashMap<String, Record>,
    reports: &[&Report],
) -> Result<Vec<Event>> {
    let ids: BTreeSet<_> = reports
        .iter()
        .filter(|report| fold::is_newer(records.get(&report.object.uid), report))
        .flat_map(|report| report.transitions.iter().map(|t| transition_id(&report.object.uid, t)))
        .collect();
    let mut known = writer.known_events(&Vec::from_iter(ids.iter().map(String::as_str))).await?;

    let mut all_spans = Vec::new();
    let mut changed = BTreeSet::new();
    let mut all_events = Vec::new();
    for report in reports {
        let uid = &report.object.uid;
        if let Some(Update { record, events, spans }) =
            fold::report(records.get(uid), &known, report)
        {
            known.extend(events.iter().map(|event| event.id.clone()));
            all_events.extend(events);
            all_spans.extend(spans.into_iter().map(|span| (uid.as_str(), span)));
            records.insert(uid.clone(), record);
            changed.insert(uid);
        }
    }
    writer.put_records(&Vec::from_iter(changed.into_iter().map(|uid| &records[uid]))).await?;
    writer.add_spans(&all_spans).await?;

    let attempts: Vec<_> = reports
        .iter()
        .filter(|report| !report.attempts.is_empty())
        .map(|report| (report.object.uid.as_str(), report.attempts.as_slice()))
        .collect();
    writer.add_attempts(&attempts).await?;
    let runs = reports.iter().flat_map(|it| it.runs.iter().map(|run| (&*it.object.uid, run)));
    writer.add_build_runs(&Vec::from_iter(runs)).await?;
    writer.add_progress(reports).await?;
    let blamed_attempt = |uid: &str| records.get(uid)?.job.cause.as_ref()?.attempt.as_ref();
    let uids = reports.iter().map(|report| report.object.uid.as_str());
    writer.quote_causes(&Vec::from_iter(uids.filter(|uid| blamed_attempt(uid).is_some()))).await?;
    Ok(all_events)
}

async fn apply_inventory(
    writer: &mut Writer<'_>,
    records: &mut HashMap<String, Record>,
    inventory: &Inventory,
) -> Result<Vec<Event>> {
    let unlisted = writer.unlisted(inventory).await?;
    let updates: Vec<_> = unlisted
        .iter()
        .filter_map(|record| fold::missing_from_inventory(record, inventory))
        .collect();
    writer.put_records(&Vec::from_iter(updates.iter().map(|update| &update.record))).await?;
    let spans = updates.iter().flat_map(|Update { record, spans, .. }| {
        spans.iter().map(|span| (record.job.uid.as_str(), span.clone()))
    });
    writer.add_spans(&Vec::from_iter(spans)).await?;
    let mut all_events = Vec::new();
    for Update { record, events, .. } in updates {
        all_events.extend(events);
        records.insert(record.job.uid.clone(), record);
    }
    Ok(all_events)
}
