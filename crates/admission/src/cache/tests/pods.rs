//! Quota counts what pods really request.

use serde_json::{Value, json};
use slipway_messages::internal::{Identity, Report};
use slipway_resources::claim::{Claim, Grant, Request};

use super::scenarios::{GPU, job};
use super::world::{World, identity, pod};

fn world(gpus: u32) -> World {
    let preemption = json!({"withinQueue": true});
    World::new(
        json!({"q": {"namespaces": ["team"], "quota": {GPU: gpus}, "preemption": preemption}}),
    )
}

fn gpus(count: u32) -> Value {
    json!({GPU: count})
}

fn used(world: &World) -> String {
    world.cache.views(world.now).remove(0).status.resources.remove(0).used
}

fn deployment() -> Identity {
    Identity { api_version: "apps/v1".into(), kind: "Deployment".into(), ..identity("web") }
}

#[test]
fn a_job_uses_the_larger_of_its_grant_and_its_pods() {
    let mut world = world(4);
    world.add("a", job("q", 2, 0));
    for (pod, count, expected) in [("a-0", 1, "2"), ("a-1", 1, "2"), ("a-1", 3, "4")] {
        world.set_pod(pod, identity("a"), gpus(count));
        assert_eq!(used(&world), expected);
    }
    world.add("b", job("q", 1, 0));
    assert_eq!(world.running(), "a");
    world.remove_pod("a-1");
    world.run(0);
    assert_eq!((&*world.running(), &*used(&world)), ("a b", "3"));
}

#[test]
fn pods_with_no_claim_count_are_not_preempted_and_outlast_a_list_of_jobs() {
    let mut world = world(3);
    world.set_pod("early-0", identity("early"), gpus(2));
    world.resync();
    world.add("urgent", job("q", 2, 9));
    assert_eq!(world.waiter("urgent").reason, "WaitingForQuota");
    // It needs only the one that its pods do not have yet.
    world.add("early", job("q", 3, 10));
    assert_eq!((&*world.running(), &*used(&world)), ("early", "3"));
}

#[test]
fn a_new_leader_grants_nothing_until_it_has_the_pods() {
    let mut world = world(1);
    world.cache.await_pods();
    world.add("a", job("q", 1, 0));
    assert_eq!(world.running(), "");
    world.resync();
    world.run(0);
    assert_eq!(world.running(), "a");
}

#[test]
fn a_victims_pods_may_be_seen_late_without_a_second_victim() {
    let mut world = world(2);
    world.add("other", job("q", 1, 1));
    world.add("victim", job("q", 1, 0));
    world.set_pod("victim-0", identity("victim"), gpus(1));
    world.add("urgent", job("q", 1, 9));
    assert_eq!(
        (&*world.running(), &*world.waiter("urgent").reason),
        ("other", "WaitingForPreemption")
    );
    // Pods that stay for good are worked around.
    world.run(5);
    assert_eq!(world.jobs["other"].revocations, ["Preempted"]);
    assert!(world.running().contains("urgent"));
}

#[test]
fn a_pod_that_is_first_seen_after_its_grant_has_ended_earns_no_new_grant() {
    for lag in [0, 60] {
        let mut world = world(1);
        world.add("victim", job("q", 1, 0));
        world.add("urgent", job("q", 1, 9));
        world.run(lag);
        world.set_pod("victim-0", identity("victim"), gpus(1));
        world.run(0);
        world.remove_pod("victim-0");
        world.run(0);
        assert_eq!((&*world.running(), &*used(&world)), ("urgent", "1"), "{lag} s late");
    }
}

#[test]
fn a_workloads_pod_earns_it_a_new_grant_only_once_it_has_outlasted_the_watchs_lag() {
    let mut world = world(1);
    let now = world.now;
    let report = |version, claim: &Claim| Report {
        object: deployment(),
        version,
        claim: Some(claim.clone()),
        created_at: now,
        ..Report::default()
    };
    let mut claim = Claim::default();
    let grant = Grant { queue: Some("q".into()), pods: pod(gpus(1)), ..Grant::default() };
    claim.replace(grant, now, 1);
    world.cache.ingest(report(1, &claim), now);
    world.submit("urgent", job("q", 1, 9));
    claim.give_back(now);
    claim.ask(Request { queue: "q".into(), pods: pod(gpus(1)), ..Request::default() }, 2);
    world.cache.ingest(report(2, &claim), now);
    world.reports.drain(..).for_each(|report| world.cache.ingest(report, now));
    let mut is_granted_after = |seconds| {
        world.tick(seconds);
        world.decide();
        world.set_pod("web-0", deployment(), gpus(1));
        world.decide();
        world.ledger.iter().any(|((uid, _), entry)| uid == "web" && entry.ended_at.is_none())
    };
    assert_eq!([0, 5].map(&mut is_granted_after), [false, true]);
}

#[test]
fn a_protected_workload_keeps_its_quota_until_it_and_its_pods_are_gone() {
    let mut world = world(1);
    let mut claim = Claim::default();
    claim.terms.is_protected = true;
    let grant = Grant { queue: Some("q".into()), pods: pod(gpus(1)), ..Grant::default() };
    claim.replace(grant, world.now, 1);
    let report = Report {
        object: deployment(),
        version: 1,
        claim: Some(claim),
        created_at: world.now,
        ..Report::default()
    };
    world.cache.ingest(report.clone(), world.now);
    world.set_pod("web-0", deployment(), gpus(1));
    world.add("urgent", job("q", 1, 9));
    assert_eq!(world.waiter("urgent").reason, "WaitingForQuota");
    // It is made again, and the word that the first was deleted comes twice.
    let deleted = Report { deleted_at: Some(world.now), ..report.clone() };
    for report in [deleted.clone(), Report { version: 2, ..report }, deleted.clone()] {
        world.cache.ingest(report, world.now);
    }
    world.remove_pod("web-0");
    world.run(2);
    assert_eq!(world.running(), "");
    world.set_pod("web-0", deployment(), gpus(1));
    world.cache.ingest(Report { version: 3, ..deleted }, world.now);
    world.run(2);
    assert_eq!(world.running(), "");
    world.remove_pod("web-0");
    world.run(0);
    assert_eq!(world.running(), "urgent");
}
