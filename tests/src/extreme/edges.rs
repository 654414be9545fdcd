//! Values at the edges of each type.

use fastrand::Rng;
use serde_json::{Value, json};

/// None is a count of replicas that is both large and allowed, which would flood the cluster.
const INT32: &[i64] = &[0, -1, 65_535, 65_536, i32::MAX as i64, i32::MIN as i64];
const INT64: &[i64] =
    &[1 << 31, 1 << 32, 9_999_999_999, 253_402_300_800, (1 << 53) + 1, i64::MAX, i64::MIN];
const FLOATS: &[f64] = &[f64::MAX, f64::MIN, 5e-324, -0.0, 0.5, 1e19];

#[rustfmt::skip]
const QUANTITIES: &[&str] = &[
    "0", "-1", "-8Ei", "1n", "0.0000000001", "8Ei", "9223372036854775807", "9223372036854775807m",
    "9999999999999999999999999999999999999999", "1e18", "1e300", "1e-300", "1024Ei", "+1.", ".5Ki",
];
#[rustfmt::skip]
const DURATIONS: &[&str] = &[
    "0s", "-1s", "1ns", "2562047h", "99999999999999h", "9223372036854775807s", "1e9", "P9999Y",
];
#[rustfmt::skip]
const TIMES: &[&str] = &[
    "9999-12-31T23:59:59Z", "9999-12-30T00:00:00Z", "9999-12-31T23:59:59-23:59",
    "0001-01-01T00:00:01Z", "0001-01-01T00:00:00+23:59", "0000-01-01T00:00:00Z",
    "1969-12-31T23:59:59Z", "2262-04-12T00:00:00Z", "2024-02-29t23:59:59.999999999999z",
];
#[rustfmt::skip]
const TEXTS: &[&str] = &[
    "", " ", "\0", "a\0b", "\u{1}\u{7f}\u{1b}[2J", "a\r\nb: c", "\u{202e}\u{2028}\u{feff}",
    "\u{1f680}\u{10ffff}", "\u{ffff}", "\"'`\\", "\\u0000", "a.*.>", "> ", "'); SELECT 1; --", "%_$1",
    "{{.}}${a}$(A)%s", "<b>&amp;", "../..", "null", "-0", "İß",
    "$serde_json::private::RawValue",
];
/// What a label's value may be.
const WORDS: &[&str] = &["", "0", "4294967295", "4294967296", "99999999999999999999", "a.b_c-d"];
const LENGTHS: &[usize] = &[63, 64, 253, 254, 4_000, 4_000, 70_000, 250_000];
const UNITS: &[&str] = &["a", "a", "\u{1f680}", "\u{1}", "\"", "a "];
const DEPTHS: &[usize] = &[60, 126, 130, 130, 1_000, 3_000];

pub fn pick<T: Clone>(random: &mut Rng, all: &[T]) -> T {
    all[random.usize(..all.len())].clone()
}

pub fn integer(random: &mut Rng, is_wide: bool) -> i64 {
    let edges = if is_wide && random.u8(..4) > 0 { INT64 } else { INT32 };
    pick(random, edges)
}

pub fn float(random: &mut Rng) -> Value {
    pick(random, FLOATS).into()
}

pub fn quantity(random: &mut Rng) -> Value {
    if random.u8(..5) == 0 { integer(random, true).into() } else { pick(random, QUANTITIES).into() }
}

pub fn duration(random: &mut Rng) -> Value {
    pick(random, DURATIONS).into()
}

pub fn time(random: &mut Rng) -> Value {
    pick(random, TIMES).into()
}

pub fn text(random: &mut Rng) -> String {
    if random.bool() {
        return pick(random, TEXTS).to_owned();
    }
    let unit = pick(random, UNITS);
    let bytes = pick(random, LENGTHS);
    unit.repeat(bytes / unit.len())
}

pub fn word(random: &mut Rng) -> String {
    if random.u8(..4) == 0 { "w".repeat(63) } else { pick(random, WORDS).to_owned() }
}

/// Text of that length which Postgres cannot compress to fit an index.
pub fn incompressible_text(random: &mut Rng, length: usize) -> String {
    std::iter::repeat_with(|| random.lowercase()).take(length).collect()
}

/// `count` valid labels of 120 bytes each.
pub fn labels(count: usize) -> Value {
    let label = |n| (format!("extreme.invalid/l{n:040}"), json!(format!("v{n:062}")));
    Value::Object((0..count).map(label).collect())
}

/// Any value, for a field whose type the API server does not check.
pub fn anything(random: &mut Rng) -> Value {
    match random.u8(..8) {
        0 => integer(random, true).into(),
        1 => float(random),
        2 => text(random).into(),
        3 => pick(random, &[json!(null), json!(true), json!([null]), json!({"": []})]),
        _ => deep(random),
    }
}

/// Delimits a placeholder for deep nesting. A real `Value` that deep would overflow the stack.
const MARK: char = '\u{e000}';

/// A placeholder for nested lists or objects, which [`render`] expands.
pub fn nested(bracket: char, depth: usize) -> Value {
    format!("{MARK}{bracket}{depth}{MARK}").into()
}

pub fn deep(random: &mut Rng) -> Value {
    nested(pick(random, &['{', '[']), pick(random, DEPTHS))
}

/// Objects only, whose keys are valid in `managedFields` too.
pub fn deep_object(random: &mut Rng) -> Value {
    nested('{', pick(random, DEPTHS))
}

pub fn render(value: &Value) -> String {
    let text = value.to_string();
    let mut parts = text.split(&format!("\"{MARK}")).map(str::to_owned).collect::<Vec<_>>();
    for part in &mut parts[1..] {
        let (nesting, rest) = part.split_once(&format!("{MARK}\"")).expect("a mark has an end");
        let depth = nesting[1..].parse().expect("a mark holds a depth");
        let (open, close) = if nesting.starts_with('{') { (r#"{"f:a":"#, "}") } else { ("[", "]") };
        *part = format!("{}{{}}{}{rest}", open.repeat(depth), close.repeat(depth));
    }
    parts.concat()
}

/// A value in a few words, for the list of mutations.
pub fn summarize(value: &Value) -> String {
    let text = value.to_string();
    if let Some(nesting) = value.as_str().and_then(|text| text.strip_prefix(MARK)) {
        return format!("{} nested {} deep", &nesting[..1], nesting[1..].trim_end_matches(MARK));
    }
    let start = String::from_iter(text.chars().take(48)).escape_debug().to_string();
    let start = start.replace("\\\"", "\"");
    if text.len() > 48 { format!("{start}… ({} bytes)", text.len()) } else { start }
}
