//! The rules of order, sharing, preemption, budgets and estimates, one at a time.

use jiff::SignedDuration;
use serde_json::{Value, json};
use slipway_messages::internal::{Identity, Report};
use slipway_resources::claim::Grant;

use super::world::{FakeJob, World, identity, pod};

pub const GPU: &str = "nvidia.com/gpu";

/// A queue of so many GPUs in the one pool.
fn queue(gpus: u32, mut more: Value) -> Value {
    more["quota"] = json!({GPU: gpus});
    more["pool"] = json!("all");
    more
}

pub fn job(queue: &str, gpus: u32, priority: i32) -> FakeJob {
    let mut job = FakeJob::default();
    job.queue = queue.to_owned();
    job.pods = pod(json!({GPU: gpus}));
    job.claim.terms.priority = priority;
    job
}

pub fn lasting(seconds: i64, mut job: FakeJob) -> FakeJob {
    job.seconds = Some(seconds);
    job
}

impl World {
    /// Submits a job, and lets a second pass.
    pub fn add(&mut self, name: &str, job: FakeJob) {
        self.submit(name, job);
        self.run(1);
    }

    fn delete(&mut self, name: &str) {
        let now = self.now;
        self.edit(name, |job| job.deleted_at = Some(now));
        self.run(1);
    }
}

#[test]
fn jobs_go_by_priority_up_to_the_cap_and_then_by_age() {
    let mut world = World::new(json!({"q": queue(1, json!({"maxPriority": 5}))}));
    for (name, priority) in [("first", 0), ("low", 1), ("high", 5), ("higher", 9)] {
        world.add(name, job("q", 1, priority));
    }
    assert_eq!(["high", "higher", "low"].map(|name| world.waiter(name).position), [1, 2, 3]);
    assert_eq!(world.waiter("low").message, "needs 1 nvidia.com/gpu; 0 free");
    world.delete("first");
    assert_eq!(world.running(), "high");
}

#[test]
fn small_jobs_pass_a_large_one_but_cannot_starve_it() {
    let mut world = World::new(json!({"q": queue(4, json!({"reserveAfterSeconds": 10}))}));
    world.add("small", lasting(3, job("q", 1, 0)));
    world.add("large", job("q", 4, 0));
    for nth in 0..20 {
        world.add(&format!("small-{nth}"), lasting(3, job("q", 1, 0)));
    }
    assert!(world.jobs["small-5"].finished_at.is_some());
    assert_eq!(world.running(), "large");
}

#[test]
fn nothing_is_reserved_for_a_job_that_waiting_would_not_help() {
    let keeps = json!({"reserveAfterSeconds": 0});
    let mut world = World::new(json!({"a": queue(2, keeps), "b": queue(2, json!({}))}));
    world.add("owner", job("b", 2, 0));
    world.add("large", job("a", 3, 0));
    world.add("small", job("a", 1, 0));
    assert_eq!(world.running(), "owner small");
}

#[test]
fn idle_quota_is_split_by_weight() {
    let specs = |gpus| json!({"a": queue(0, json!({"weight": 3})), "b": queue(0, json!({})), "idle": queue(gpus, json!({}))});
    let mut world = World::new(specs(0));
    for nth in 0..20 {
        world.add(&format!("b{nth}"), job("b", 1, 0));
        world.add(&format!("a{nth}"), job("a", 1, 0));
    }
    assert_eq!(world.waiter("a0").reason, "NeverFits");
    world.configure(specs(8));
    world.run(1);
    assert_eq!(world.running(), "a0 a1 a2 a3 a4 a5 b0 b1");
}

#[test]
fn an_owner_takes_its_quota_back_and_the_victim_keeps_its_place() {
    let mut world = World::new(json!({"a": queue(2, json!({})), "b": queue(2, json!({}))}));
    for name in ["a1", "a2", "a3"] {
        let mut job = job("a", 2, 9);
        job.stop_seconds = 5;
        world.add(name, job);
    }
    world.add("owner", job("b", 2, 0));
    assert_eq!((&*world.running(), &*world.waiter("owner").reason), ("a1", "WaitingForPreemption"));
    world.run(5);
    assert_eq!(world.running(), "a1 owner");
    assert_eq!(world.jobs["a2"].revocations, ["Reclaimed"]);
    assert_eq!(world.waiter("a2").position, 1);
}

#[test]
fn victims_are_the_fewest_and_cheapest_and_only_if_that_is_enough() {
    let start = |gpus, priority| {
        let mut world =
            World::new(json!({"q": queue(8, json!({"preemption": {"withinQueue": true}}))}));
        for (name, gpus, priority) in [("big", 3, 1), ("old", 1, 1), ("vip", 3, 5), ("young", 1, 1)]
        {
            world.add(name, job("q", gpus, priority));
        }
        world.add("new", job("q", gpus, priority));
        world.running()
    };
    assert_eq!(start(1, 9), "big new old vip");
    assert_eq!(start(2, 9), "new old vip young");
    assert_eq!(start(5, 9), "new vip");
    assert_eq!(start(6, 5), "big old vip young");
    assert_eq!(start(1, 1), "big old vip young");
}

#[test]
fn a_victim_that_does_not_stop_is_named_and_worked_around() {
    let mut world =
        World::new(json!({"q": queue(3, json!({"preemption": {"withinQueue": true}}))}));
    world.add("other", job("q", 1, 1));
    let mut stuck = job("q", 1, 0);
    stuck.stop_seconds = 1_000_000;
    world.add("stuck", stuck);
    world.add("urgent", job("q", 2, 9));
    world.add("small", job("q", 1, 0));
    assert_eq!(world.running(), "other");
    world.run(15);
    assert_eq!(world.running(), "urgent");
    let blocked = world.waiter("other");
    assert!(blocked.message.contains("team/stuck was told to stop"), "{blocked:?}");
}

#[test]
fn an_unacknowledged_preemption_stops_further_ones() {
    let mut world =
        World::new(json!({"q": queue(3, json!({"preemption": {"withinQueue": true}}))}));
    ["a", "b", "c"].into_iter().for_each(|name| world.add(name, job("q", 1, 0)));
    world.submit("urgent", job("q", 1, 9));
    world.cache.ingest(world.reports.pop().unwrap(), world.now);
    for _ in 0..10 {
        world.tick(60);
        world.decide();
    }
    assert_eq!(world.ledger.values().filter(|entry| entry.revocation.is_some()).count(), 1);
}

#[test]
fn a_job_gets_the_first_flavor_that_has_room_and_suits_it() {
    let flavor = |name| json!({"name": name, "nodeLabels": {"model": name}, "quota": {GPU: 2}});
    let mut world = World::new(json!({"q": {"flavors": [flavor("h100"), flavor("a100")]}}));
    let mut picky = job("q", 1, 0);
    picky.node_selector.push(("model".into(), "a100".into()));
    for (name, job) in [("picky", picky), ("one", job("q", 2, 0)), ("two", job("q", 1, 0))] {
        world.add(name, job);
    }
    let model = |name: &str| {
        world.jobs[name].claim.grant.clone().unwrap().flavor.unwrap().node_labels["model"].clone()
    };
    assert_eq!(["picky", "one", "two"].map(model), ["a100", "h100", "a100"]);
    world.add("huge", job("q", 3, 0));
    assert!(
        world.waiter("huge").message.contains("needs 3 nvidia.com/gpu of flavor h100; at most 2")
    );
}

#[test]
fn a_spent_budget_holds_jobs_until_it_renews_and_may_stop_them() {
    for suspends in [false, true] {
        let budget =
            json!({"resource": GPU, "hours": 0.01, "period": "day", "suspendRunning": suspends});
        let mut world = World::new(json!({"q": queue(8, json!({"budgets": [budget]}))}));
        world.add("done", lasting(6, job("q", 2, 0)));
        world.add("long", job("q", 2, 0));
        world.run(8);
        world.restart();
        world.resync();
        world.run(2);
        assert_eq!(world.running(), "long");
        world.run(1);
        world.add("late", job("q", 1, 0));
        assert_eq!(world.running(), if suspends { "" } else { "long" });
        let late = world.waiter("late");
        assert_eq!(late.reason, "BudgetSpent");
        assert_eq!(late.estimated_start, "2030-01-02T00:00:00Z".parse().ok());
        world.tick(24 * 3600 - 14);
        world.run(1);
        assert_eq!(world.running(), "late long");
    }
}

#[test]
fn pausing_shrinking_or_deleting_a_queue_stops_no_job() {
    let mut world = World::new(json!({"q": queue(4, json!({}))}));
    world.add("running", job("q", 3, 0));
    world.configure(json!({"q": queue(4, json!({"paused": true}))}));
    world.add("waiting", job("q", 1, 0));
    assert_eq!(
        world.jobs["waiting"].claim.request.clone().unwrap().answer.unwrap().reason,
        "QueuePaused"
    );
    for specs in [json!({"q": queue(1, json!({}))}), json!({"q": {"quota": {GPU: "x"}}}), json!({})]
    {
        world.configure(specs);
        world.run(400);
        assert_eq!(world.running(), "running");
    }
}

#[test]
fn a_job_that_ran_before_its_queue_existed_counts_at_once() {
    let mut world = World::new(json!({}));
    let mut early = job("", 2, 0);
    let grant = Grant { pods: early.pods.clone(), ..Grant::default() };
    early.claim.replace(grant, world.now, 1);
    world.submit("early", early);
    world.edit("early", |job| job.claim.terms.priority = 1);
    world.configure(json!({"q": queue(2, json!({"namespaces": ["team"]}))}));
    world.add("new", job("q", 1, 0));
    assert_eq!(world.running(), "early");
}

#[test]
fn only_an_inventory_that_should_have_a_job_shows_that_it_is_missing() {
    let mut world = World::new(json!({"q": queue(1, json!({}))}));
    world.add("b", job("q", 1, 0));
    let Identity { api_version, kind, .. } = identity("b");
    for (field, value, expected) in [
        ("present", json!(["a"]), true),
        ("present", json!(["b"]), false),
        ("scope", json!({"namespace": "team"}), true),
        ("scope", json!({"namespace": "other"}), false),
        ("scope", json!(null), false),
        ("kind", json!("Other"), false),
        ("version", json!(0), false),
        ("after", json!("a"), true),
        ("after", json!("b"), false),
        ("through", json!("b"), true),
        ("through", json!("a"), false),
    ] {
        let mut inventory = json!({
            "cluster": "", "apiVersion": api_version, "kind": kind, "scope": "cluster",
            "version": 1000, "time": world.now, "present": [],
        });
        inventory[field] = value;
        let inventory = serde_json::from_value(inventory).unwrap();
        assert_eq!(world.cache.has_claim_missing_from(&inventory), expected, "{inventory:?}");
    }
}

#[test]
fn a_deleted_job_holds_quota_until_its_pods_are_gone() {
    let mut world = World::new(json!({"q": queue(1, json!({}))}));
    let mut slow = job("q", 1, 0);
    slow.stop_seconds = 4;
    world.add("slow", slow);
    world.add("next", job("q", 1, 0));
    world.delete("slow");
    assert_eq!(world.running(), "");
    world.run(3);
    assert_eq!(world.running(), "next");
    let entry = world.ledger.values().find(|entry| entry.job.uid == "slow").unwrap();
    assert_eq!(entry.ended_at, Some(world.jobs["slow"].spans[0].1));
}

#[test]
fn a_job_that_ends_with_its_claim_erased_releases_its_quota() {
    let mut world = World::new(json!({"q": queue(1, json!({}))}));
    ["erased", "next"].into_iter().for_each(|name| world.add(name, job("q", 1, 0)));
    world.edit("erased", |job| job.is_suspended = true);
    let report = world.reports.pop().unwrap();
    world.cache.ingest(Report { claim: None, finished_at: Some(world.now), ..report }, world.now);
    world.run(1);
    assert_eq!(world.running(), "next");
}

#[test]
fn a_spent_budget_for_one_flavor_sends_jobs_to_another() {
    let flavors = ["h100", "a100"].map(|name| json!({"name": name, "quota": {GPU: 4}}));
    let budget = json!({"resource": GPU, "flavor": "h100", "hours": 0.001, "period": "week"});
    let mut world = World::new(json!({"q": {"flavors": flavors, "budgets": [budget]}}));
    world.add("early", job("q", 1, 0));
    world.run(3);
    world.add("late", job("q", 1, 0));
    let flavor = |name: &str| world.jobs[name].claim.grant.clone().unwrap().flavor.unwrap().name;
    assert_eq!(["early", "late"].map(flavor), ["h100", "a100"]);
}

#[test]
fn starts_are_estimated_from_deadlines_and_past_runs_or_not_at_all() {
    let mut world = World::new(json!({"q": queue(1, json!({}))}));
    let start = world.now;
    let after = |seconds| Some(start + SignedDuration::from_secs(seconds));
    let mut first = lasting(20, job("q", 1, 0));
    first.claim.terms.deadline_seconds = Some(100);
    world.add("first", first);
    ["second", "third", "fourth"].into_iter().for_each(|it| world.add(it, job("q", 1, 0)));
    assert_eq!(world.waiter("second").estimated_start, after(100));
    assert_eq!(world.waiter("third").estimated_start, None);
    world.run(20);
    assert_eq!(world.waiter("third").estimated_start, after(40));
    assert_eq!(world.waiter("fourth").estimated_start, after(60));
    world.run(20);
    assert_eq!(
        world.waiter("third").estimated_start,
        None,
        "the job ahead has outrun its estimate"
    );
}

#[test]
fn only_the_admitted_job_gets_a_decision_when_the_queue_advances() {
    let mut world = World::new(json!({"q": queue(1, json!({}))}));
    (0..10).for_each(|nth| world.add(&format!("job-{nth}"), job("q", 1, 0)));
    world.edit("job-0", |job| job.is_suspended = true);
    world.cache.ingest(world.reports.pop().unwrap(), world.now);
    world.tick(100);
    world.decide();
    let answer =
        world.cache.take_decisions(world.now).into_iter().map(|decision| decision.object.name);
    assert_eq!(Vec::from_iter(answer), ["job-1"]);
}

#[test]
fn a_victim_is_not_told_the_name_of_another_namespaces_job() {
    let in_namespace = |namespace: &str| {
        let namespace = namespace.to_owned();
        let name = "secret".into();
        let kind = "TFJob".into();
        crate::cache::job::Job::new(slipway_messages::internal::Identity {
            namespace,
            name,
            kind,
            ..Default::default()
        })
    };
    assert_eq!(in_namespace("a").name_shown_to(&in_namespace("a")), "TFJob a/secret");
    assert_eq!(in_namespace("a").name_shown_to(&in_namespace("b")), "another namespace's job");
}
