//! The meter and the books together, over a table that stands for Postgres.

use serde_json::{Value, json};
use slipway_reconcile::{Coverage, QueueView, View};
use slipway_store::Precedent;
use slipway_workloads::{Ancestry, Ending};

use super::*;

struct Rig {
    meter: Meter,
    books: Books,
    now: i64,
    queues: Vec<Arc<QueueView>>,
    grant: Precedent,
    stored: BTreeMap<(String, Timestamp), Charge>,
    checkpoint: Checkpoint,
}

fn at(milliseconds: i64) -> Timestamp {
    Timestamp::from_millisecond(milliseconds).unwrap()
}

/// One of Slipway's own, which was bound in that second.
fn pod(name: &str, second: i64) -> TrackedPod {
    let mut ancestry = Ancestry::default();
    ancestry.is_ours = true;
    let mut pod = TrackedPod { ancestry: ancestry.into(), ..TrackedPod::default() };
    pod.view.meta.uid = name.into();
    pod.view.namespace = "team".into();
    pod.view.node = Some("old".into());
    pod.view.scheduled_at = Some(at(second * 1000));
    pod
}

fn foreign(name: &str, second: i64) -> TrackedPod {
    let mut pod = TrackedPod { ancestry: Arc::default(), ..pod(name, second) };
    pod.view.has_started = true;
    pod
}

/// Its kubelet said so in that second, some time after its containers had ended.
fn finished(mut pod: TrackedPod, second: i64) -> TrackedPod {
    pod.view.ending = Some(Ending { is_success: true, at: Some(at((second - 2) * 1000)) });
    pod.view.written_at = Some(at(second * 1000));
    pod
}

impl Rig {
    /// At 10 s, with a meter that has run since 0.
    fn new() -> Self {
        let mut rig = Self {
            meter: Meter::resume(Checkpoint::default(), &[], at(0)).0,
            books: Books::new(Vec::new()),
            now: 0,
            queues: Vec::new(),
            grant: Precedent::default(),
            stored: BTreeMap::new(),
            checkpoint: Checkpoint::default(),
        };
        rig.give(&PodEvent::Listed);
        rig.run_until(10_000);
        rig
    }

    /// Another leader takes over at that time, from what was stored.
    fn restart(&mut self, now: i64) {
        let open = Vec::from_iter(self.stored.values().filter(|it| it.ended_at.is_none()).cloned());
        self.now = now;
        self.meter = Meter::resume(self.checkpoint.clone(), &open, at(now)).0;
        self.books = Books::new(open);
        self.give(&PodEvent::Listed);
    }

    fn set_queue(&mut self, name: &str, mut spec: Value) {
        spec["namespaces"] = json!(["team"]);
        let raw = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}));
        self.queues = vec![Arc::new(QueueView::read(raw.unwrap()).unwrap().1)];
        self.meter.cover(vec!["team".into()], at(self.now));
    }

    fn run_until(&mut self, end: i64) {
        self.run_lagging(end, 0);
    }

    fn run_lagging(&mut self, end: i64, lag: i64) {
        while self.now < end {
            self.now = end.min(self.now + 200);
            self.give(&PodEvent::Progress {
                scope: String::new(),
                version: 1,
                seen_at: at(self.now),
                as_of: at(self.now - lag),
            });
        }
    }

    fn give(&mut self, event: &PodEvent) {
        self.meter.observe(event, |pod| Identity {
            namespace: pod.namespace.clone(),
            ..Identity::default()
        });
    }

    fn see(&mut self, pod: TrackedPod) {
        self.give(&PodEvent::Changed { pod: pod.into(), seen_at: at(self.now) });
    }

    fn see_go(&mut self, pod: TrackedPod) {
        self.give(&PodEvent::Gone { pod: pod.into(), seen_at: at(self.now) });
    }

    /// Returns every charge as its pod, its milliseconds, and its queue and flavor if it has them.
    fn store(&mut self) -> Vec<String> {
        let batch = self.meter.take_batch(at(self.now));
        let precedents = batch.beginnings().into_iter().map(|(pod, ..)| {
            let own = self.stored.values().filter(|it| it.pod_uid == pod);
            let charged_until = own.filter_map(|it| it.ended_at).max();
            (pod, Precedent { charged_until, ..self.grant.clone() })
        });
        let around = Surroundings {
            queues: self.queues.clone(),
            coverage: &|namespace| Coverage::new(&self.queues, namespace, &BTreeMap::new()),
            node_labels: &|node| {
                (node != "gone").then(|| Arc::new([("model".into(), node.into())].into()))
            },
        };
        for charge in self.books.enter(&batch, precedents.collect(), &around) {
            let row = self.stored.entry((charge.pod_uid.clone(), charge.started_at));
            let row = row.or_insert_with(|| charge.clone());
            row.ended_at = row.ended_at.or(charge.ended_at);
        }
        self.checkpoint = batch.checkpoint;
        let show = |it: &Charge| {
            let end = it.ended_at.map(|end| end.as_millisecond().to_string()).unwrap_or_default();
            let span = format!("{} {}..{end}", it.pod_uid, it.started_at.as_millisecond());
            it.queue.iter().chain(&it.flavor).fold(span, |all, name| all + " " + name)
        };
        self.stored.values().map(show).collect()
    }
}

#[test]
fn a_pod_is_charged_from_its_binding_to_its_end_and_anew_when_it_is_resized() {
    let mut rig = Rig::new();
    let mut unbound = pod("a", 0);
    unbound.view.scheduled_at = None;
    rig.see(unbound.clone());
    assert_eq!(rig.store(), [""; 0]);
    rig.run_until(12_300);
    rig.see(pod("a", 12));
    rig.see(pod("b", 12));
    rig.run_until(15_100);
    rig.see(TrackedPod { requests: [("cpu".into(), "2".parse().unwrap())].into(), ..pod("a", 12) });
    rig.run_until(20_900);
    rig.see(finished(pod("a", 12), 20));
    rig.see_go(pod("b", 12));
    assert_eq!(rig.store(), ["a 12300..15100", "a 15100..20900", "b 12300..20900"]);
    assert_eq!(Vec::from_iter(rig.stored.values().map(|it| it.resources.len())), [1, 2, 1]);
}

#[test]
fn late_events_go_by_the_pods_own_times_and_an_unknown_end_is_not_charged() {
    for is_killed in [false, true] {
        let mut rig = Rig::new();
        ["done", "forced", "lost"].into_iter().for_each(|name| rig.see(pod(name, 10)));
        rig.run_until(20_000);
        rig.store();
        rig.now = 90_000;
        if is_killed {
            rig.restart(90_000);
        }
        rig.run_until(90_100);
        rig.see(finished(pod("done", 10), 30));
        rig.see(finished(pod("brief", 40), 50));
        let mut forced = pod("forced", 10);
        forced.view.deleted_at = Some(at(60_000));
        rig.see_go(forced);
        rig.give(&PodEvent::Missing { uid: "lost".into() });
        let expected =
            ["brief 41000..51000", "done 10000..31000", "forced 10000..61000", "lost 10000..20000"];
        assert_eq!(rig.store(), expected);
    }
}

#[test]
fn a_watch_that_lags_with_no_sign_of_it_adds_nothing_to_a_removed_pod() {
    let mut rig = Rig::new();
    let mut forced = pod("forced", 10);
    rig.see(forced.clone());
    rig.run_until(26_000);
    forced.view.deleted_at = Some(at(20_000));
    rig.see_go(forced);
    assert_eq!(rig.store(), ["forced 10000..21000"]);
}

#[test]
fn a_pod_that_a_lagging_watch_loses_is_charged_only_as_far_as_the_watch_had_come() {
    for is_killed in [false, true] {
        let mut rig = Rig::new();
        rig.see(pod("lost", 10));
        rig.run_lagging(50_000, 30_000);
        rig.store();
        if is_killed {
            rig.restart(60_000);
        }
        rig.give(&PodEvent::Missing { uid: "lost".into() });
        assert_eq!(rig.store(), ["lost 10000..20000"]);
    }
}

#[test]
fn a_charge_is_right_to_a_second_however_late_each_end_is_seen() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let bound = random.i64(10_000..12_000);
        let ended = bound + random.i64(1..4000);
        let mut rig = Rig::new();
        rig.run_until(bound + random.i64(0..3000));
        rig.see(pod("a", bound / 1000));
        rig.run_until(ended + random.i64(0..3000));
        rig.see(finished(pod("a", bound / 1000), ended / 1000));
        let shown = rig.store();
        let length = |it: &Charge| it.ended_at.unwrap().duration_since(it.started_at).as_millis();
        let charged = rig.stored.values().map(length).sum::<i128>() as i64;
        assert!((charged - (ended - bound)).abs() <= 1000, "{bound}..{ended}: {shown:?}");
    }
}

#[test]
fn an_outage_of_the_api_server_adds_nothing_to_a_pod_that_records_no_end() {
    let mut rig = Rig::new();
    let mut rejected = pod("rejected", 10);
    rig.see(rejected.clone());
    rig.run_until(11_000);
    (11..=600).for_each(|second| rig.meter.tick(at(second * 1000)));
    rig.now = 600_000;
    rig.give(&PodEvent::Resumed { seen_at: at(rig.now) });
    rig.run_until(600_100);
    rejected.view.ending = Some(Ending { is_success: false, at: None });
    rig.see(rejected);
    assert_eq!(rig.store(), ["rejected 10000..11000"]);
}

#[test]
fn a_pod_whose_containers_never_started_is_charged_for_all_its_time_on_the_node() {
    let stuck = |name| {
        let mut pod = finished(pod(name, 10), 10);
        pod.view.ending = Some(Ending { is_success: false, at: None });
        pod
    };
    let mut rig = Rig::new();
    for name in ["seen", "stamped", "missed"] {
        let mut waiting = stuck(name);
        waiting.view.ending = None;
        rig.see(waiting);
    }
    rig.run_until(70_000);
    rig.see(stuck("seen"));
    let mut stamped = stuck("stamped");
    stamped.view.written_at = Some(at(60_000));
    rig.see(stamped);
    rig.run_until(80_000);
    rig.store();
    rig.restart(600_000);
    ["missed", "unknown"].into_iter().for_each(|name| rig.see(stuck(name)));
    assert_eq!(rig.store(), ["missed 10000..80000", "seen 10000..70000", "stamped 10000..61000"]);
}

#[test]
fn a_watch_that_lags_adds_nothing_to_a_pod_that_records_no_end() {
    for is_resumed in [false, true] {
        let mut rig = Rig::new();
        let mut stuck = pod("stuck", 10);
        stuck.view.written_at = Some(at(10_000));
        rig.see(stuck.clone());
        rig.run_lagging(50_000, 30_000);
        if is_resumed {
            rig.give(&PodEvent::Resumed { seen_at: at(rig.now) });
        }
        stuck.view.ending = Some(Ending { is_success: false, at: None });
        stuck.view.modified_at = Some(at(20_000));
        rig.see(stuck);
        assert_eq!(rig.store(), ["stuck 10000..21000"]);
    }
}

#[test]
fn a_resize_goes_by_the_pods_write_and_a_device_that_passes_to_it_does_not() {
    let sized = |cpu: &str, version, second: i64| {
        let requests = [("cpu".into(), cpu.parse().unwrap())].into();
        let mut pod = TrackedPod { requests, ..pod("a", 10) };
        pod.view.meta.version = version;
        pod.view.modified_at = Some(at(second * 1000));
        pod
    };
    let mut rig = Rig::new();
    rig.see(sized("4", 1, 10));
    rig.run_lagging(50_000, 30_000);
    rig.see(sized("1", 2, 20));
    rig.run_lagging(60_000, 30_000);
    rig.see(sized("2", 2, 20));
    rig.run_until(70_000);
    let mut forged = sized("3", 3, 0);
    forged.view.modified_at = Some(Timestamp::MAX);
    rig.see(forged);
    assert_eq!(rig.store(), ["a 10000..21000", "a 21000..60000", "a 60000..70000", "a 70000.."]);
}

#[test]
fn a_pod_that_is_given_again_is_not_charged_again() {
    let mut rig = Rig::new();
    rig.see(pod("a", 10));
    rig.run_until(20_100);
    rig.see(finished(pod("a", 10), 20));
    rig.store();
    rig.restart(90_000);
    rig.see(finished(pod("a", 10), 25));
    // A list comes before the replay of what led to it.
    for replayed in [finished(pod("b", 30), 40), pod("b", 30), finished(pod("b", 30), 40)] {
        rig.see(replayed);
        rig.store();
    }
    assert_eq!(rig.store(), ["a 10000..20100", "b 31000..41000"]);
}

#[test]
fn nothing_is_charged_from_before_the_cut_over_or_before_a_queue_took_it_in() {
    let mut rig = Rig::new();
    rig.checkpoint =
        Checkpoint { since: Some(at(8000)), seen_at: Some(at(8000)), ..Checkpoint::default() };
    rig.restart(10_000);
    rig.see(pod("ours", 1));
    rig.see(finished(pod("over", 1), 5));
    rig.run_until(20_000);
    rig.store();
    rig.set_queue("q", json!({}));
    rig.see(foreign("covered", 19));
    rig.run_until(50_000);
    rig.see(foreign("labelled", 30));
    let expected =
        ["covered 20000.. q", "labelled 50000.. q", "ours 8000..20000", "ours 20000.. q"];
    assert_eq!(rig.store(), expected);
    rig.set_queue("next", json!({}));
    rig.run_until(60_000);
    assert!(rig.store().ends_with(&["ours 20000..60000 q".into(), "ours 60000.. next".into()]));
}

#[test]
fn the_flavor_is_that_of_the_node() {
    let flavor =
        |name, model| json!({"name": name, "nodeLabels": {"model": model}, "quota": {"cpu": 1}});
    let flavors = [flavor("h100", "new"), flavor("a100", "old"), flavor("spot", "old")];
    for (node, granted, expected) in [
        ("old", "h100", "a 10000.. q a100"),
        ("old", "spot", "a 10000.. q spot"),
        ("other", "h100", "a 10000.. q"),
        ("gone", "h100", "a 10000.. q h100"),
    ] {
        let mut rig = Rig::new();
        rig.set_queue("q", json!({"flavors": flavors}));
        (rig.grant.queue, rig.grant.flavor) = (Some("q".into()), Some(granted.into()));
        let mut pod = pod("a", 10);
        pod.view.node = Some(node.into());
        rig.see(pod);
        assert_eq!(rig.store(), [expected]);
    }
}

#[test]
fn a_full_buffer_begins_no_charge_but_ends_each() {
    let mut rig = Rig::new();
    (0..MAX_READINGS).for_each(|n| rig.see(pod(&n.to_string(), 10)));
    rig.see(pod("late", 10));
    rig.see_go(pod("0", 10));
    assert_eq!((rig.meter.readings.len(), rig.meter.take_skipped()), (MAX_READINGS + 1, 1));
    assert!(!rig.meter.running.contains_key("late"));
}
