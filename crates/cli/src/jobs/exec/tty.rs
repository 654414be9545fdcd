//! Hands the user's terminal to a process in a pod.

use std::io;

use futures::SinkExt;
use futures::channel::mpsc::Sender;
use kube::api::TerminalSize;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};

/// While it lives, every key goes to the pod, Ctrl-C included.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Sends the window's size, now and whenever it changes.
pub async fn send_sizes(mut sizes: Sender<TerminalSize>) -> anyhow::Result<()> {
    let mut changes = signal(SignalKind::window_change())?;
    loop {
        let size = termios::tcgetwinsize(io::stdout())?;
        sizes.send(TerminalSize { width: size.ws_col, height: size.ws_row }).await?;
        changes.recv().await;
    }
}
