//! Label selectors, as kubectl's `-l` takes them.

use slipway_store::LabelRequirement;

/// The limit on terms and values together.
const MAX_PARTS: usize = 64;

pub fn parse(selector: &str) -> Result<Vec<LabelRequirement>, String> {
    if selector.trim().is_empty() {
        return Ok(Vec::new());
    }
    if selector.split(',').count() > MAX_PARTS {
        return Err(format!("labelSelector may have at most {MAX_PARTS} terms and values."));
    }
    let mut in_set = false;
    let between_terms = |c| {
        in_set = c == '(' || (in_set && c != ')');
        c == ',' && !in_set
    };
    let read = |text: &str| {
        term(text.trim()).ok_or_else(|| {
            format!(
                "labelSelector: {text:?} is not like key=value, key!=value, key, !key, \
                 key in (a,b) or key notin (a,b)."
            )
        })
    };
    selector.split(between_terms).map(read).collect()
}

fn term(text: &str) -> Option<LabelRequirement> {
    let (key, values, negated) = if let Some((head, set)) = text.split_once('(') {
        let (key, operator) = head.trim_end().rsplit_once(char::is_whitespace)?;
        let negated = ["in", "notin"].iter().position(|&known| known == operator)? == 1;
        (key, set.strip_suffix(')')?.split(',').collect(), negated)
    } else if let Some((key, value)) = text.split_once("!=") {
        (key, vec![value], true)
    } else if let Some((key, value)) = text.split_once("==").or_else(|| text.split_once('=')) {
        (key, vec![value], false)
    } else if let Some(key) = text.strip_prefix('!') {
        (key, Vec::new(), true)
    } else {
        (text, Vec::new(), false)
    };
    let key = word(key, "-_./").filter(|key| !key.is_empty())?;
    let values = values.into_iter().map(|value| word(value, "-_.")).collect::<Option<_>>()?;
    Some(LabelRequirement { key, values, negated })
}

fn word(text: &str, punctuation: &str) -> Option<String> {
    let text = text.trim();
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c));
    is_plain.then(|| text.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn test(key: &str, values: &[&str], negated: bool) -> LabelRequirement {
        LabelRequirement {
            key: key.into(),
            values: values.iter().map(|&v| v.into()).collect(),
            negated,
        }
    }

    #[test]
    fn reads_every_operator() {
        let selector = "a=1, b == 2,c!=3,x.io/d, !e,f in (1, 2),g notin(3),h=";
        let wanted = [
            test("a", &["1"], false),
            test("b", &["2"], false),
            test("c", &["3"], true),
            test("x.io/d", &[], false),
            test("e", &[], true),
            test("f", &["1", "2"], false),
            test("g", &["3"], true),
            test("h", &[""], false),
        ];
        assert_eq!(parse(selector).unwrap(), wanted);
    }

    #[test]
    fn names_the_term_that_is_wrong() {
        for bad in ["=1", "a in (1", "a on (1)", "a b", "!a=1", "a=1=2", "a>1", "a='1'", ""] {
            let error = parse(&format!("ok=1,{bad}")).unwrap_err();
            assert!(error.contains(&format!("{bad:?}")), "{error}");
        }
    }

    #[test]
    fn a_selector_has_at_most_64_parts() {
        assert_eq!(parse(&["a"; 64].join(",")).unwrap().len(), 64);
        assert!(parse(&format!("a in ({})", ["b"; 65].join(","))).unwrap_err().contains("64"));
    }

    #[test]
    fn a_damaged_selector_is_refused_or_has_plain_words() {
        slipway_fuzz::texts(&["a=1,x.io/b != 2", "!c,d in (1, 2),e notin(3)"], |selector| {
            let Ok(tests) = parse(selector) else { return false };
            for LabelRequirement { key, values, .. } in tests {
                let words = format!("{key}{}", values.concat());
                let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
                assert!(!key.is_empty() && words.chars().all(is_plain));
            }
            true
        });
    }
}
