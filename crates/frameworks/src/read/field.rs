//! A cursor into a manifest that knows its own path.

use serde_json::Value;
use slipway_resources::json::items;
use slipway_resources::problem::{Path, Problems, suggestion};

/// A value of the wrong type reads as absent: the schema check has already reported it, and
/// reading on finds the manifest's other problems in the same pass.
#[derive(Clone, Debug)]
pub(crate) struct Field<'a> {
    pub value: &'a Value,
    pub path: Path,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: Path::default() }
    }

    pub fn get(&self, name: &str) -> Self {
        Self { value: &self.value[name], path: self.path.field(name) }
    }

    /// The block of a spec that holds its run policy. KubeDL's Go client writes an XGBoostJob's with
    /// a capital letter.
    pub fn run_policy(&self) -> Self {
        self.get("RunPolicy").if_set().unwrap_or_else(|| self.get("runPolicy"))
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    pub fn if_set(self) -> Option<Self> {
        self.is_set().then_some(self)
    }

    /// An empty string reads as absent, as it does in Go.
    pub fn text(&self) -> Option<&'a str> {
        self.value.as_str().filter(|text| !text.is_empty())
    }

    pub fn string(&self) -> Option<String> {
        self.text().map(str::to_owned)
    }

    pub fn flag(&self) -> Option<bool> {
        self.value.as_bool()
    }

    pub fn items(&self) -> impl Iterator<Item = Self> {
        let items = items(self.value).iter().enumerate();
        items.map(|(index, value)| Self { value, path: self.path.index(index) })
    }

    pub fn entries(&self) -> impl Iterator<Item = (&'a str, Self)> {
        let keys = self.value.as_object().into_iter().flat_map(|object| object.keys());
        keys.map(|key| (key.as_str(), self.get(key))).filter(|(_, field)| field.is_set())
    }

    /// A non-negative integer, saturating at `u32::MAX`.
    pub fn count(&self, problems: &mut Problems) -> Option<u32> {
        let number = self.value.as_i64()?;
        if number < 0 {
            self.refuse(problems, format!("must not be negative, but is {number}"));
            return None;
        }
        Some(u32::try_from(number).unwrap_or(u32::MAX))
    }

    pub fn positive(&self, problems: &mut Problems) {
        if let Some(number) = self.value.as_i64().filter(|number| *number < 1) {
            self.refuse(problems, format!("must be at least 1, but is {number}"));
        }
    }

    pub fn absolute_path(&self, problems: &mut Problems) -> Option<&'a str> {
        if let Some(path) = self.text().filter(|path| !path.starts_with('/')) {
            self.refuse(problems, format!("{path:?} must be an absolute path"));
        }
        self.text()
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)], problems: &mut Problems) -> Option<T> {
        let text = self.text()?;
        let found = choices.iter().find(|(name, _)| *name == text);
        if found.is_none() {
            let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
            let hint = suggestion(text, names.iter().copied());
            self.refuse(problems, format!("{text:?} is not one of {}{hint}", names.join(", ")));
        }
        found.map(|(_, value)| *value)
    }

    pub fn required_text(&self, problems: &mut Problems) -> Option<&'a str> {
        if self.value.is_null() || self.value == "" {
            self.refuse(problems, "is required");
        }
        self.text()
    }

    pub fn refuse(&self, problems: &mut Problems, message: impl Into<String>) {
        problems.error(self.path.clone(), message);
    }

    pub fn warn(&self, problems: &mut Problems, message: impl Into<String>) {
        problems.warn(self.path.clone(), message);
    }

    pub fn warn_if_set(&self, problems: &mut Problems, message: &str) {
        if self.is_set() {
            self.warn(problems, message);
        }
    }
}
