//! Kubernetes quantities (`500m`, `2Gi`, `1e3`) as exact numbers.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::iter::Sum;
use std::ops::{Add, AddAssign};
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

const NANOS_PER_UNIT: i128 = 1_000_000_000;
const MAX_TEXT_LENGTH: usize = 64;
/// Each is a thousand times the one before, starting at a nano-unit.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
/// Each is 1,024 times the one before, starting at a whole unit.
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// An amount of a resource, in billionths of a unit. Finer amounts round away from zero.
///
/// Quantities compare by value: `1Ki` equals `1024`. Addition saturates.
#[derive(Clone, Copy, Debug, Default, serde_with::SerializeDisplay)]
pub struct Quantity {
    nanos: i128,
    /// Whether to print with `Ki`, `Mi` and so on, as it was written.
    binary: bool,
}

/// Why a text is not a quantity.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("a quantity is a number with an optional suffix, such as 2, 500m or 4Gi")]
    Malformed,
    #[error("the suffix {0:?} is unknown; use m, k, M, G, T, P or E, or Ki, Mi, Gi, Ti, Pi or Ei")]
    UnknownSuffix(String),
    #[error("it is too large or has too many digits")]
    OutOfRange,
}

impl Quantity {
    pub const ZERO: Self = Self { nanos: 0, binary: false };

    /// Reads the text form.
    pub fn parse(text: &str) -> Result<Self, QuantityError> {
        if text.len() > MAX_TEXT_LENGTH {
            return Err(QuantityError::OutOfRange);
        }
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, suffix) = unsigned.split_at(end.unwrap_or(unsigned.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || (whole.is_empty() && fraction.is_empty()) {
            return Err(QuantityError::Malformed);
        }
        let fraction = fraction.trim_end_matches('0');
        let (power_of_1024, power_of_ten) = read_suffix(suffix)?;
        let magnitude = format!("0{whole}{fraction}")
            .parse::<i128>()
            .ok()
            .and_then(|digits| digits.checked_mul(1024_i128.pow(power_of_1024)))
            .and_then(|digits| shift(digits, power_of_ten + 9 - fraction.len() as i32))
            .ok_or(QuantityError::OutOfRange)?;
        let nanos = if text.starts_with('-') { -magnitude } else { magnitude };
        Ok(Self { nanos, binary: power_of_1024 > 0 })
    }

    /// Reads a JSON string or number, as Kubernetes does.
    pub fn from_json(value: &Value) -> Result<Self, QuantityError> {
        match value {
            Value::String(text) => Self::parse(text.trim()),
            Value::Number(number) => Self::parse(&number.to_string()),
            _ => Err(QuantityError::Malformed),
        }
    }

    /// That many cores, bytes or devices.
    pub fn from_units(units: i64) -> Self {
        Self { nanos: i128::from(units) * NANOS_PER_UNIT, binary: false }
    }

    /// The exact amount, in billionths of a unit.
    pub fn nanos(self) -> i128 {
        self.nanos
    }

    /// Another amount, printed in the same style.
    #[must_use]
    pub fn with_nanos(self, nanos: i128) -> Self {
        Self { nanos, ..self }
    }

    /// Whole units, rounded up. Saturates at the ends of `i64`.
    pub fn ceil(self) -> i64 {
        let units = self.nanos / NANOS_PER_UNIT + i128::from(self.nanos % NANOS_PER_UNIT > 0);
        units.clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }

    /// What `count` of these come to, unless that overflows.
    pub fn checked_mul(self, count: impl Into<i128>) -> Option<Self> {
        Some(Self { nanos: self.nanos.checked_mul(count.into())?, ..self })
    }
}

/// The powers of 1,024 and of ten that a suffix stands for.
fn read_suffix(suffix: &str) -> Result<(u32, i32), QuantityError> {
    if let Some(index) = DECIMAL_SUFFIXES.iter().position(|known| *known == suffix) {
        return Ok((0, 3 * index as i32 - 9));
    }
    if let Some(index) = BINARY_SUFFIXES.iter().position(|known| *known == suffix) {
        return Ok((index as u32, 0));
    }
    let exponent = suffix.strip_prefix(['e', 'E']).and_then(|digits| digits.parse::<i16>().ok());
    exponent
        .map(|exponent| (0, exponent.into()))
        .ok_or_else(|| QuantityError::UnknownSuffix(suffix.to_owned()))
}

/// Multiplies a non-negative number by a power of ten, rounding up.
fn shift(digits: i128, power: i32) -> Option<i128> {
    match 10_i128.checked_pow(power.unsigned_abs()) {
        _ if digits == 0 => Some(0),
        factor if power >= 0 => digits.checked_mul(factor?),
        Some(divisor) => Some(digits / divisor + i128::from(digits % divisor > 0)),
        None => Some(1),
    }
}

/// Kubernetes' canonical form: no fraction, and the largest suffix that loses nothing.
impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nanos == 0 {
            return f.pad("0");
        }
        let units = self.nanos / NANOS_PER_UNIT;
        let (mut number, step, suffixes): (_, _, &[&str]) =
            if self.binary && self.nanos % NANOS_PER_UNIT == 0 && units.abs() >= 1024 {
                (units, 1024, &BINARY_SUFFIXES)
            } else {
                (self.nanos, 1000, &DECIMAL_SUFFIXES)
            };
        let mut index = 0;
        while number % step == 0 && index + 1 < suffixes.len() {
            number /= step;
            index += 1;
        }
        f.pad(&format!("{number}{}", suffixes[index]))
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text)
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        self.nanos.cmp(&other.nanos)
    }
}

impl Hash for Quantity {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.nanos.hash(state);
    }
}

impl Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let binary = if self.nanos == 0 { other.binary } else { self.binary };
        Self { nanos: self.nanos.saturating_add(other.nanos), binary }
    }
}

impl AddAssign for Quantity {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(quantities: I) -> Self {
        quantities.fold(Self::ZERO, Add::add)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_json(&Value::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn inline_schema() -> bool {
        true
    }

    /// A CRD cannot say "string or any number": int-or-string would refuse `cpu: 0.5`.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-preserve-unknown-fields": true,
            crate::schema::CHECKED_AS: crate::schema::QUANTITY,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn quantity(text: &str) -> Quantity {
        Quantity::parse(text).unwrap()
    }

    #[test]
    fn prints_what_kubernetes_prints() {
        for (text, canonical) in [
            ("0Gi", "0"),
            ("0.5", "500m"),
            (".5", "500m"),
            ("+5.", "5"),
            ("-1.5", "-1500m"),
            ("1000m", "1"),
            ("1024", "1024"),
            ("2000", "2k"),
            ("1.5Gi", "1536Mi"),
            ("1024Mi", "1Gi"),
            ("0.5Ki", "512"),
            ("0.1Ki", "102400m"),
            ("1E", "1E"),
            ("1E3", "1k"),
            ("12e-3", "12m"),
            ("0.1n", "1n"),
            ("1e-999", "1n"),
        ] {
            assert_eq!(quantity(text).to_string(), canonical, "{text}");
        }
    }

    #[test]
    fn refuses_what_is_not_a_quantity() {
        for text in ["", "Gi", ".", "1.2.3", "--1", "lots"] {
            assert_eq!(Quantity::parse(text), Err(QuantityError::Malformed), "{text}");
        }
        for suffix in ["GB", "gi", "K", " Gi", "e"] {
            let refusal = Err(QuantityError::UnknownSuffix(suffix.into()));
            assert_eq!(Quantity::parse(&format!("1{suffix}")), refusal);
        }
        assert_eq!(Quantity::parse("1e99"), Err(QuantityError::OutOfRange));
    }

    #[test]
    fn json_numbers_are_exact_and_rounding_goes_up() {
        assert_eq!(Quantity::from_json(&json!(0.1)), Ok(quantity("100m")));
        assert_eq!(Quantity::from_json(&json!(true)), Err(QuantityError::Malformed));
        assert_eq!(["1", "1001m", "-1500m", "2Ki"].map(|q| quantity(q).ceil()), [1, 2, -1, 2048]);
        assert_eq!(quantity("1e29").checked_mul(10), None);
    }

    fn any_quantity() -> impl Strategy<Value = Quantity> {
        "-?[0-9]{1,6}(\\.[0-9]{0,4})?(|n|u|m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi|e-?[0-9])"
            .prop_map(|text| quantity(&text))
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

            #[test]
            fn the_text_form_loses_nothing(a in any_quantity(), b in any_quantity()) {
                prop_assert_eq!(quantity(&(a + b).to_string()), a + b);
            }

            #[test]
            fn multiplying_is_repeated_adding(a in any_quantity(), count in 0..50_u32) {
                prop_assert_eq!(a.checked_mul(count), Some((0..count).map(|_| a).sum()));
            }

            #[test]
            fn order_follows_value_across_suffixes(mebi in 0..1_i64 << 30, milli in 0..1_i64 << 60) {
                let expected = (i128::from(mebi) * 1024 * 1024 * 1000).cmp(&milli.into());
    let a = quantity(&format!("{mebi}Mi"));
    let b = quantity(&format!("{milli}m"));
                prop_assert_eq!(a.cmp(&b), expected);
            }

            #[test]
            fn any_text_is_refused_or_read_back(text in "[-+.0-9eEKMGimé ]{0,12}|[0-9]{30,70}Ei") {
                if let Ok(parsed) = Quantity::parse(&text) {
                    prop_assert_eq!(quantity(&parsed.to_string()), parsed);
                }
            }
        }
}
