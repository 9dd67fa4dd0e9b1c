//! The page of the manual that the program writes.

use super::Lab;

const COMMANDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference/commands.md");

#[test]
fn the_page_of_commands_follows_the_argument_definitions() {
    let lab = Lab::new();
    lab.run("sheen man --markdown >commands.md");
    let (code, difference, errors) = lab.attempt(&format!("diff {COMMANDS} commands.md"));
    assert!(
        code == Some(0),
        "the page is out of date; run `cargo run -- man --markdown >docs/reference/commands.md`:\n{difference}{errors}"
    );
}
