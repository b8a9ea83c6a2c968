//! The command lines and variables of each release in `tests/tests/releases` still work.
//!
//! A line of their files is `SHELL COMMAND => STATUS WORDS`, where the output must hold the words.
#![cfg(all(target_os = "linux", feature = "cuda", feature = "wgpu"))]

mod support;

use std::{
    env, fs,
    path::Path,
    process::{Command, Stdio},
};

use support::{ALLFOLD, output_of};

const RELEASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/tests/releases");

/// Runs each line of each release's `file`, as the script that `script` makes of its command.
fn check(file: &str, script: impl Fn(&str) -> Vec<String>) {
    let path = format!("{}:{}", Path::new(ALLFOLD).parent().unwrap().display(), env::var("PATH").unwrap());
    let releases = fs::read_dir(RELEASES).unwrap().map(|entry| entry.unwrap().path());
    let (mut checked, mut breaks) = (0, String::new());
    for release in releases.filter(|path| path.is_dir()) {
        let text = fs::read_to_string(release.join(file)).unwrap();
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (command, expected) = line.split_once(" => ").unwrap();
            let (status, words) = expected.split_once(' ').unwrap_or((expected, ""));
            let (script, folder) = (script(command), tempfile::tempdir().unwrap());
            let mut command = Command::new(&script[0]);
            command.args(&script[1..]).current_dir(&folder).env_clear();
            command.env("PATH", &path).env("RELEASE", &release);
            let output =
                output_of(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()));
            let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            if output.status.code() != status.parse().ok() || !printed.contains(words) {
                breaks += &format!("{}: {line}\nbut got {}:\n{printed}\n", release.display(), output.status);
            }
            checked += 1;
        }
    }
    assert!(checked > 0 && breaks.is_empty(), "{breaks}");
}

#[test]
fn their_command_lines_work() {
    check("commands.txt", |command| ["sh", "-euc", command].map(str::to_owned).into());
}

/// Two ranks run a sum with only the line's variables. `$PLACE` and `$JOB` are the usual ones.
#[test]
fn their_variables_are_read() {
    check("variables.txt", |variables| {
        let script = format!(
            r#"PLACE="MASTER_ADDR=$MASTER_ADDR MASTER_PORT=$MASTER_PORT ALLFOLD_SECRET=$ALLFOLD_SECRET"
            JOB="RANK=$RANK WORLD_SIZE=$WORLD_SIZE $PLACE"
            exec env -i PATH="$PATH" {variables} allfold bench all-reduce --sizes 8 --iters 1 --json"#
        );
        [ALLFOLD, "run", "--ranks", "2", "--", "sh", "-euc", &script].map(str::to_owned).into()
    });
}
