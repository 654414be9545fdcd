use super::*;
use crate::object::{Meta, RawObject};

#[derive(Clone, Debug)]
struct Thing(Meta);

impl View for Thing {
    type Spec = ();
    type Status = ();

    fn read(raw: RawObject<(), ()>) -> Option<(Key, Self)> {
        Some((key(), Self(raw.meta())))
    }

    fn meta(&self) -> &Meta {
        &self.0
    }

    fn meta_mut(&mut self) -> &mut Meta {
        &mut self.0
    }
}

fn key() -> Key {
    Key::new("team", "job")
}

fn thing(uid: &str, version: u64) -> Thing {
    Thing(Meta { name: "pod".into(), uid: uid.into(), version, ..Meta::default() })
}

fn version(contents: &Contents<Thing>) -> Option<u64> {
    contents.cached(&key(), "pod").map(|cached| cached.0.version)
}

fn synced(scope: &str) -> Contents<Thing> {
    let mut contents = Contents::default();
    contents.replace(scope, Contents::default(), 0);
    contents
}

#[test]
fn a_lagging_watch_does_not_undo_our_write() {
    let mut contents = synced("");
    contents.insert(&key(), thing("a", 5));
    contents.insert(&key(), thing("a", 7));
    assert!(contents.apply(key(), thing("a", 5)).is_empty());
    assert_eq!(version(&contents), Some(7));
    assert_eq!(contents.apply(key(), thing("a", 8)).len(), 1);
}

#[test]
fn a_late_answer_does_not_bring_back_what_is_gone() {
    let mut contents = synced("");
    contents.apply(key(), thing("a", 5));
    contents.remove(key(), thing("a", 6));
    contents.insert(&key(), thing("a", 5));
    assert_eq!(version(&contents), None);
}

#[test]
fn a_new_list_tells_of_an_object_replaced_meanwhile() {
    let (mut contents, mut listed) = (synced(""), Contents::default());
    contents.apply(key(), thing("a", 5));
    listed.apply(key(), thing("b", 9));
    let changes = contents.replace("", listed, 9);
    let told: Vec<_> = changes.iter().map(|c| (c.object.0.uid.as_str(), c.gone)).collect();
    assert_eq!(told, [("a", true), ("b", false)]);
}

#[test]
fn one_namespaces_watch_says_nothing_of_another() {
    let (mut contents, mut busy) = (synced("team"), Contents::default());
    busy.apply(Key::new("busy", "job"), thing("b", 9));
    contents.replace("busy", busy, 9);
    contents.insert(&key(), thing("a", 5));
    assert_eq!(version(&contents), Some(5));

    let changes = contents.replace("busy", Contents::default(), 10);
    assert_eq!(changes.iter().map(|c| c.object.0.uid.as_str()).collect::<Vec<_>>(), ["b"]);
    assert_eq!(version(&contents), Some(5));
}

#[test]
fn what_is_written_while_a_list_is_read_outlasts_that_list() {
    for (scope, was_listed) in [("", false), ("", true), ("team", false)] {
        let mut contents = synced(scope);
        let mut listed = contents.begin_list(scope);
        if was_listed {
            listed.apply(key(), thing("a", 5));
        }
        contents.insert(&key(), thing("a", 8));
        assert!(contents.replace(scope, listed, 7).is_empty());
        assert_eq!(version(&contents), Some(8));
    }
}

#[test]
fn a_list_overrules_what_came_and_went_before_it_and_what_a_restored_etcd_lacks() {
    let mut contents = synced("");
    let listed = contents.begin_list("");
    contents.insert(&key(), thing("a", 5));
    assert!(contents.replace("", listed, 7)[0].gone);

    contents.insert(&key(), thing("b", 90));
    let listed = contents.begin_list("");
    assert!(contents.replace("", listed, 7)[0].gone);
}
