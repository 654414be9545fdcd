//! Random queues and jobs, with messages that are lost, late and repeated, and leaders that die.

use std::collections::HashMap;

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_resources::claim::Grant;
use slipway_resources::demand::Resources;
use slipway_resources::queue::Limits;

use super::world::{FakeJob, World, pod};

/// SLIPWAY_TEST_SEEDS asks for a deeper search.
const SEEDS: u64 = 120;
const STEPS: usize = 400;
const GPU: &str = "example.com/gpu";
const QUEUES: [&str; 4] = ["a", "b", "c", "d"];

#[test]
fn quota_is_never_exceeded_or_leaked_and_the_ledger_is_exact() {
    let seeds = std::env::var("SLIPWAY_TEST_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    let mut revocations = HashMap::<String, u32>::new();
    let mut borrowings = 0;
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let mut world = World::new(QUEUES.into_iter().map(|it| (it, spec(&mut random))).collect());
        for _ in 0..STEPS {
            step(&mut world, &mut random);
            borrowings += check_quota(&world);
        }
        wind_down(&mut world);
        check_ledger(&world);
        for reason in world.jobs.values().flat_map(|job| &job.revocations) {
            *revocations.entry(reason.clone()).or_default() += 1;
        }
    }
    assert!(borrowings > 0 && revocations.len() == 3, "too tame: {revocations:?}");
}

fn spec(random: &mut Rng) -> Value {
    let mut limits = |resource: &str| {
        let mut limits = json!({"quota": {resource: random.u8(0..7)}});
        for field in ["borrowingLimit", "lendingLimit"] {
            if random.u8(0..3) == 0 {
                limits[field] = json!({resource: random.u8(0..4)});
            }
        }
        limits
    };
    let mut spec = limits("cpu");
    spec["flavors"] = ["new", "old"]
        .map(|name| {
            let mut flavor = limits(GPU);
            flavor["name"] = json!(name);
            flavor["nodeLabels"] = json!({"model": name});
            flavor
        })
        .into();
    if random.u8(0..5) > 0 {
        spec["pool"] = json!("shared");
    }
    spec["weight"] = json!(random.u8(1..4));
    spec["reserveAfterSeconds"] = json!(random.u8(0..30));
    spec["preemption"] = json!({"withinQueue": random.bool(), "reclaim": random.u8(0..4) > 0});
    if random.u8(0..4) == 0 {
        let budget = json!({"resource": "cpu", "hours": 0.05, "period": "day", "suspendRunning": random.bool()});
        spec["budgets"] = json!([budget]);
    }
    spec
}

fn step(world: &mut World, random: &mut Rng) {
    let name = random.choice(world.jobs.keys()).cloned();
    let now = world.now;
    match (random.u8(0..100), name) {
        (0..8, _) | (_, None) => {
            let mut job = FakeJob::default();
            job.queue = random.choice(QUEUES).unwrap().to_owned();
            job.pods = pod(json!({"cpu": random.u8(1..5), GPU: random.u8(0..4)}));
            job.node_selector
                .extend((random.u8(0..4) == 0).then(|| ("model".into(), "old".into())));
            job.seconds = Some(random.i64(1..40));
            job.stop_seconds = random.i64(0..25);
            job.claim.terms.priority = random.i32(0..3);
            world.submit(&format!("job-{:03}", world.jobs.len()), job);
        }
        (8..9, Some(name)) => world.edit(&name, |job| job.deleted_at = Some(now)),
        (9..11, Some(name)) => world.edit(&name, |job| job.is_suspended = !job.is_suspended),
        (11..13, Some(name)) => {
            world.edit(&name, |job| job.pods.0.values_mut().for_each(|pods| pods.count = 2));
        }
        (13..14, _) => world.restart(),
        (14..18, _) => world.resync(),
        (18..40, _) => {
            for report in deliver(&mut world.reports, random) {
                world.cache.ingest(report, now);
            }
        }
        (40..60, _) => deliver(&mut world.decisions, random)
            .into_iter()
            .for_each(|it| world.deliver_decision(it)),
        (60..80, _) => {
            world.decide();
            // Killed between the ledger's write and the publishing.
            if random.u8(0..30) == 0 {
                world.restart();
            }
            world.decisions.extend(world.cache.take_decisions(now));
        }
        _ => world.tick(random.i64(1..4)),
    }
}

/// Some of the messages, in any order. Others are lost, and some stay to come again or later.
fn deliver<T: Clone>(messages: &mut Vec<T>, random: &mut Rng) -> Vec<T> {
    random.shuffle(messages);
    let delivered = messages.iter().filter(|_| random.u8(0..4) > 0).cloned().collect();
    messages.retain(|_| random.u8(0..3) == 0);
    delivered
}

fn units(resources: &Resources, resource: &str) -> Option<i64> {
    resources.get(resource).map(|amount| amount.ceil())
}

/// Whether `grants` keep to every quota, worked out from the specs alone. Counts the borrowers.
fn check_usage(world: &World, grants: &[&Grant]) -> Result<u32, String> {
    let mut borrowers = 0;
    for (resource, flavor) in [("cpu", None), (GPU, Some(0)), (GPU, Some(1))] {
        let mut borrowed = 0;
        let mut on_offer = 0;
        for queue in &world.queues {
            let flavor = flavor.map(|at: usize| &queue.spec.flavors[at]);
            let limits: &Limits = flavor.map_or(&queue.spec.limits, |flavor| &flavor.limits);
            let counts = |grant: &&&Grant| {
                let own = grant.flavor.as_ref().map(|it| &it.name);
                grant.queue.as_ref() == Some(&queue.meta.name)
                    && flavor.is_none_or(|flavor| own == Some(&flavor.placement.name))
            };
            let amounts =
                grants.iter().filter(counts).filter_map(|it| units(&it.pods.total(), resource));
            let used = amounts.sum::<i64>();
            let quota = limits.quota[resource].ceil();
            let may_borrow = queue
                .spec
                .pool
                .as_ref()
                .map_or(0, |_| units(&limits.borrowing_limit, resource).unwrap_or(99));
            if used > quota + may_borrow {
                return Err(format!("queue {} uses {used} {resource}", queue.meta.name));
            }
            if queue.spec.pool.is_some() {
                borrowed += (used - quota).max(0);
                on_offer +=
                    (quota - used).clamp(0, units(&limits.lending_limit, resource).unwrap_or(99));
                borrowers += u32::from(used > quota);
            }
        }
        if borrowed > on_offer {
            return Err(format!("{borrowed} {resource} are borrowed, and {on_offer} lent"));
        }
    }
    Ok(borrowers)
}

fn check_quota(world: &World) -> u32 {
    let grants = Vec::from_iter(world.jobs.values().filter_map(|job| job.claim.grant.as_ref()));
    check_usage(world, &grants).unwrap()
}

/// With no more faults, every job that an empty pool has room for runs to its end.
fn wind_down(world: &mut World) {
    for name in Vec::from_iter(world.jobs.keys().cloned()) {
        world.edit(&name, |job| job.is_suspended = false);
    }
    world.resync();
    for _ in 0..1000 {
        world.tick(20);
        world.settle();
        check_quota(world);
        let is_waiting = |job: &FakeJob| job.claim.request.is_some() && could_fit(world, job);
        if world.jobs.values().all(|job| job.claim.grant.is_none()) {
            let Some((name, _)) = world.jobs.iter().find(|(_, job)| is_waiting(job)) else { break };
            assert_eq!(world.waiter(name).reason, "BudgetSpent", "{name} waits in an empty pool");
            world.tick(24 * 3600);
        }
    }
    world.tick(60);
    world.settle();
    for (name, job) in
        world.jobs.iter().filter(|(_, job)| job.deleted_at.or(job.finished_at).is_none())
    {
        assert!(!could_fit(world, job), "{name} never ran: {job:?}");
        assert_eq!(world.waiter(name).reason, "NeverFits");
    }
}

fn could_fit(world: &World, job: &FakeJob) -> bool {
    let flavors = world.queues[0].spec.flavors.iter().skip(job.node_selector.len());
    flavors.into_iter().any(|flavor| {
        let queue = Some(job.queue.clone());
        let flavor = Some(flavor.placement.clone());
        check_usage(world, &[&Grant { queue, flavor, pods: job.pods.clone(), ..Grant::default() }])
            .is_ok()
    })
}

fn check_ledger(world: &World) {
    for (name, job) in &world.jobs {
        let entries = Vec::from_iter(world.ledger.values().filter(|entry| entry.job.uid == *name));
        assert!(entries.iter().all(|entry| entry.ended_at.is_some()), "leaked: {entries:?}");
        let cpu_seconds = |resources: &Resources, from, to: Timestamp| {
            units(resources, "cpu").unwrap() * to.duration_since(from).as_secs()
        };
        let charged = entries
            .iter()
            .map(|it| cpu_seconds(&it.resources, it.started_at, it.ended_at.unwrap()));
        let charged = charged.sum::<i64>();
        let held_until = |limit: Timestamp| {
            let spans = job.spans.iter().map(|(it, until)| (it, limit.min(*until).max(it.since)));
            spans.map(|(it, until)| cpu_seconds(&it.pods.total(), it.since, until)).sum::<i64>()
        };
        match job.deleted_at {
            None => assert_eq!(charged, held_until(world.now), "{name}: {entries:?}\n{job:?}"),
            // Nothing records when its pods stopped, so the charge may run until admission looks.
            Some(at) => assert!(charged >= held_until(at), "{name}: {entries:?}\n{job:?}"),
        }
    }
}
