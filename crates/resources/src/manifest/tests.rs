use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

fn objects(text: impl AsRef<[u8]>) -> Vec<Value> {
    read(text.as_ref()).unwrap().into_iter().map(|document| document.object).collect()
}

fn refusal(text: impl AsRef<[u8]>) -> String {
    read(text.as_ref()).unwrap_err().to_string()
}

#[test]
fn encodings_and_line_endings_change_nothing() {
    let clean = "# größe\nkind: Ä\nscript: |\n  one\n  two\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let files: [Vec<u8>; 5] = [
        clean.replace('\n', "\r").into(),
        format!("---\n# nothing\n---\n{windows}...\n---\n").into(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        windows.into(),
    ];
    for file in files {
        assert_eq!(objects(&file), [json!({"kind": "Ä", "script": "one\ntwo\n"})]);
    }
}

#[test]
fn scalars_mean_what_they_mean_to_kubectl() {
    let text = "a: [0644, 0o17, 0x1F, 1_000, -3, 08, 2.0, .5, 1e3, yes, Off, n, ~, 'no', !!str 1]\n\
                b: [1Gi, 1.2.3, 2030-01-31, 1:30, -inf, nan, 1e999, 0x]\n8080: x";
    let a = json!([420, 15, 31, 1000, -3, 8, 2, 0.5, 1000, true, false, false, null, "no", "1"]);
    let b = json!(["1Gi", "1.2.3", "2030-01-31", "1:30", "-inf", "nan", "1e999", "0x"]);
    assert_eq!(objects(text), [json!({"a": a, "b": b, "8080": "x"})]);
}

#[test]
fn own_keys_win_over_merged_ones_and_keep_their_lines() {
    let text =
        "one: &one\n  a: 1\n  b: 1\ntwo: &two {b: 2, c: 2}\nall:\n  a: 0\n  <<: [*one, *two]\n";
    let document = read(text.as_bytes()).unwrap().remove(0);
    assert_eq!(document.object["all"], json!({"a": 0, "b": 1, "c": 2}));
    let lines = ["a", "b", "c", "absent"].map(|key| document.line_of(&Path::of(["all", key])));
    assert_eq!(lines, [6, 3, 4, 5]);
    assert_eq!(document.warnings(), Problems::default());
}

#[test]
fn the_last_of_two_keys_wins_with_a_warning() {
    let document = read(b"list:\n- a: 1\n  a: 2\n").unwrap().remove(0);
    assert_eq!(document.object, json!({"list": [{"a": 2}]}));
    let warnings: Vec<_> = document.warnings().iter().map(ToString::to_string).collect();
    assert_eq!(warnings, ["list[0].a: is given twice; this one replaces the one on line 2"]);
}

#[test]
fn joined_json_and_lists_are_opened() {
    let text = "{\n\t\"a\":\"\\ud83d\\ude00\\/\"\n}{\"kind\": \"List\", \"items\": [\n{\"b\": 1},\n{\"c\": 2}]}";
    assert_eq!(objects(text), [json!({"a": "😀/"}), json!({"b": 1}), json!({"c": 2})]);
    assert_eq!(read(text.as_bytes()).unwrap()[2].line_of(&Path::of(["c"])), 5);
}

#[test]
fn refusals_name_the_line_and_the_cause() {
    for (text, start) in [
        (&b"a: 1\nb: caf\xe9\n"[..], "line 2: this is not UTF-8"),
        (b"a: 1\n\0b: 2\n", "line 2: this is not UTF-8"),
        (b"a\0:\0 \x001\0", "line 1: this is not UTF-8"),
        (b"a: 1\nb: c: d\n", "line 2: not valid YAML"),
        (b"a: 1\n---\njust words\n", "line 3: expected a mapping"),
        (b"a: 1\nb: {{ .Values.b }}\n", "line 2: a key must be text"),
        (b"a: &a [*a]\n", "line 1: an alias cannot be inside"),
        (b"a: .inf\n", "line 1: JSON has no number"),
    ] {
        assert!(refusal(text).starts_with(start), "{}", refusal(text));
    }
    assert!(refusal("a:\u{a0}1\nb: 2\n").contains("line 1 has a no-break space"));
}

#[test]
fn each_limit_is_enforced() {
    let mut bomb = "a0: &a0 [1, 1]\n".to_owned();
    let mut tower = "a0: &a0 1\n".to_owned();
    for level in 1..=MAX_DEPTH {
        bomb += &format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
        tower += &format!("a{level}: &a{level} [*a{}]\n", level - 1);
    }
    let echo = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 16), "*a, ".repeat(1 << 10));
    for (text, cause) in [
        (bomb, "repeat over 200000 values"),
        (format!("a: [{}]", "1,".repeat(MAX_VALUES)), "over 1000000 values"),
        (tower, "nested more than 100 deep"),
        (echo, "over 32 MiB of text"),
        (format!("a: {}{}", "[".repeat(200), "]".repeat(200)), "nested more than 100 deep"),
        ("{}".repeat(MAX_DOCUMENTS + 1), "over 10000 objects"),
        (" ".repeat(MAX_FILE_BYTES + 1), "larger than 16 MiB"),
    ] {
        let refusal = refusal(text);
        assert!(refusal.contains(cause), "{refusal}");
    }
}

fn any_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<String>().prop_map(Value::from),
        "(no|y|0644|1e3|~|<<|[ \n:#-]{0,4})".prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 32, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map("[a-z<]{1,3}", inner, 0..4).prop_map(|map| json!(map)),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn what_is_written_as_json_or_yaml_is_read_back(value in any_value()) {
        let object = json!({"value": value});
        prop_assert_eq!(objects(format!("{object}\n{object:#}")), [object.clone(), object.clone()]);
        prop_assert_eq!(objects(serde_saphyr::to_string(&object).unwrap()), [object]);
    }
}
