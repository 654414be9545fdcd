//! What a YAML scalar means. kubectl follows YAML 1.1, where `no` is false and `0644` is octal.

use serde_json::{Number, Value};

/// The value of a scalar, given the name of its `!!` tag if it has one.
pub(super) fn resolve(text: &str, plain: bool, tag: Option<&str>) -> Result<Value, String> {
    match tag {
        None if plain => unquoted(text),
        None | Some("str" | "timestamp") => Ok(text.into()),
        Some(tag @ ("int" | "float" | "bool" | "null")) => match (tag, unquoted(text)?) {
            ("int" | "float", value @ Value::Number(_))
            | ("bool", value @ Value::Bool(_))
            | ("null", value @ Value::Null) => Ok(value),
            _ => Err(format!("the value does not fit its tag !!{tag}")),
        },
        Some(tag) => Err(format!("the tag !!{tag} is not supported; write the value out")),
    }
}

fn unquoted(text: &str) -> Result<Value, String> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" | "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => {
            true.into()
        }
        "false" | "False" | "FALSE" | "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => {
            false.into()
        }
        _ if is_not_finite(text) => {
            return Err(format!("JSON has no number {text}; put it in quotes"));
        }
        _ => number(text).map_or_else(|| text.into(), Value::Number),
    })
}

fn is_not_finite(text: &str) -> bool {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    matches!(unsigned, ".inf" | ".Inf" | ".INF") || matches!(text, ".nan" | ".NaN" | ".NAN")
}

fn number(text: &str) -> Option<Number> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || matches!(c, '+' | '-' | '.')) {
        return None;
    }
    let text = text.replace('_', "");
    integer(&text).or_else(|| {
        let float = text.parse::<f64>().ok()?;
        // JSON from Go has no ".0", so `replicas: 2.0` reaches the API server as an integer.
        let exact = float.fract() == 0.0 && float.abs() < 2_f64.powi(63);
        if exact { Some((float as i64).into()) } else { Number::from_f64(float) }
    })
}

fn integer(text: &str) -> Option<Number> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        Some(("0o" | "0O", digits)) => (8, digits),
        Some(("0b" | "0B", digits)) => (2, digits),
        _ if unsigned.starts_with('0') => (8, unsigned),
        _ => (10, unsigned),
    };
    if digits.starts_with('+') {
        return None;
    }
    let magnitude = i128::from(u64::from_str_radix(digits, radix).ok()?);
    Number::from_i128(if text.starts_with('-') { -magnitude } else { magnitude })
}
