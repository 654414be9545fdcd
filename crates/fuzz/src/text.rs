//! Mutations of text.

use fastrand::Rng;

/// Separated by `|`: the punctuation of the formats that Slipway parses, and boundary numbers.
const FRAGMENTS: &str = "0|1|9|-|+|.|,|e|E|x|i|Ei|n|/|*|=|!|(|)|[|]|{|}|:|: |- |? |#|&a |*a|<<: |!!int \
    |!!binary |>|\"|'|\\|\\u|%|@| |\t|\n|\n  |\r|---\n|...\n|\0|\u{feff}|é|𝕏|0x|0o|.inf|~|4294967295\
    |9223372036854775807|170141183460469231731687303715884105727|e-999999999|e999999999";

pub(crate) fn damage(text: &mut String, random: &mut Rng) {
    let start = text.floor_char_boundary(random.usize(..=text.len()));
    let end = text.ceil_char_boundary((start + random.usize(..8)).min(text.len()));
    let fragment = random.choice(Vec::from_iter(FRAGMENTS.split('|'))).unwrap_or_default();
    match random.u8(..16) {
        0 => text.truncate(start),
        1 => text.insert_str(start, &fragment.repeat(random.usize(2..300))),
        2..5 => text.insert_str(start, &text[start..end].repeat(random.usize(1..4))),
        5..8 => text.replace_range(start..end, ""),
        8..11 => text.replace_range(start..end, fragment),
        _ => text.insert_str(start, fragment),
    }
}
