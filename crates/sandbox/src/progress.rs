//! Progress messages, on standard error.

use std::io::Write;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

/// Prints a line. Unlike `eprintln!`, it does not panic if the reader has gone.
pub fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Shows a long step: a title, and on a terminal a spinner with the latest detail.
pub struct Spinner(ProgressBar);

impl Spinner {
    pub fn start(title: impl std::fmt::Display) -> Self {
        say(title);
        let style = ProgressStyle::with_template("  {spinner} {elapsed} {wide_msg}");
        let bar = ProgressBar::new_spinner().with_style(style.expect("the template is valid"));
        bar.enable_steady_tick(Duration::from_millis(200));
        Self(bar)
    }

    pub fn detail(&self, text: &str) {
        self.0.set_message(text.trim().to_owned());
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
