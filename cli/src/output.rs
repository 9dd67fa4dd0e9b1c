//! Printing: names as text, and JSON.

use std::fmt::Write as _;
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sheen_client::{Condition, Target};

/// Like `println!`, but a closed pipe is an error and not a panic. It writes once, however many lines there are, so
/// that `grep -q` cannot leave between them.
macro_rules! say {
    ($($arguments:tt)*) => {{
        use std::io::Write as _;
        std::io::stdout().write_all((format!($($arguments)*) + "\n").as_bytes())
    }};
}
pub(crate) use say;

/// Whether a reader such as `head` has seen enough.
pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub(crate) fn complain(error: &anyhow::Error) {
    if !is_closed_pipe(error) {
        // In one write, which syslog takes for one message.
        let _ = io::stderr().write_all(format!("sheen: {error:#}\n").as_bytes());
    }
}

/// Replaces the line of progress, if a terminal shows it.
pub(crate) fn progress(line: &str) {
    if io::stderr().is_terminal() {
        let _ = write!(io::stderr(), "\r{line}\x1b[K");
    }
}

/// A path for standard output: as text on a terminal, and as it is for another program.
pub(crate) fn for_stdout(path: &Path) -> Vec<u8> {
    static TERMINAL: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| io::stdout().is_terminal());
    if *TERMINAL { text(path).into() } else { path.as_os_str().as_bytes().into() }
}

pub(crate) fn json(value: &serde_json::Value) -> io::Result<()> {
    say!("{value:#}")
}

/// A path as text that loses nothing: a backslash is doubled, and a control character or a byte
/// that is not UTF-8 becomes `\xNN`.
pub(crate) fn text(path: &Path) -> String {
    let mut text = String::new();
    let escape = |text: &mut String, bytes: &[u8]| {
        bytes.iter().for_each(|byte| write!(text, "\\x{byte:02x}").expect("a string takes anything"))
    };
    for chunk in path.as_os_str().as_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\\' => text.push_str("\\\\"),
                _ if character.is_control() => {
                    escape(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes())
                }
                _ => text.push(character),
            }
        }
        escape(&mut text, chunk.invalid());
    }
    text
}

/// `sheen-OST0003`, as Lustre names targets.
pub(crate) fn target_name(file_system: &str, target: Target) -> String {
    // Without an MGS, the file system's name is not known.
    if file_system.is_empty() { target.to_string() } else { format!("{file_system}-{target}") }
}

pub(crate) fn condition(condition: &Condition) -> String {
    match condition {
        Condition::Resyncing { percent } => format!("resyncing, {percent}% done"),
        Condition::Waiting(cause) => cause.clone(),
        _ => "in sync".into(),
    }
}

/// The kind of a target in lower case, and its index.
pub(crate) fn kind_and_index(target: Target) -> (&'static str, u16) {
    match target {
        Target::Mgt => ("mgt", 0),
        Target::Mdt(index) => ("mdt", index.0),
        Target::Ost(index) => ("ost", index.0),
    }
}

/// Goes on after a path that failed, as `lfs` does, and fails at the end.
#[derive(Default)]
pub(crate) struct Failures(Option<anyhow::Error>);

impl Failures {
    pub(crate) fn note(&mut self, outcome: anyhow::Result<()>) {
        outcome.err().and_then(|error| self.0.replace(error)).iter().for_each(complain);
    }

    pub(crate) fn finish(self) -> anyhow::Result<()> {
        self.0.map_or(Ok(()), Err)
    }
}
