//! `allfold doctor`

mod support;

use std::process::Command;

use support::{ALLFOLD, allfold, output_of, success};

/// The line about `subject` and the next, with single spaces.
#[track_caller]
fn about(report: &str, subject: &str) -> String {
    let lines: Vec<_> = report.lines().chain([""]).collect();
    let found = lines.windows(2).find(|pair| pair[0].get(10..).is_some_and(|rest| rest.starts_with(subject)));
    let found = found.unwrap_or_else(|| panic!("nothing is about {subject}:\n{report}"));
    found.join(" ").split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn it_tries_every_link_and_never_shows_the_secret() {
    let report = success(output_of(allfold("doctor").env("ALLFOLD_SECRET", "sixteen letters or more")));
    for link in ["shm", "tls", "quic", "tcp"] {
        assert!(about(&report, link).starts_with("ok"), "{report}");
    }
    assert!(about(&report, "environment").contains("ALLFOLD_SECRET") && !report.contains("sixteen"));
    assert!(about(&report, "socket buffers").contains("KiB to receive"));
    if cfg!(feature = "wgpu") {
        assert!(!about(&report, "adapter 0").starts_with("BROKEN"), "{report}");
        assert!(about(&report, "  limits").contains("MiB a binding"), "{report}");
    } else {
        assert!(report.contains("--features wgpu"), "{report}");
    }
    let cuda = report.split_once("\nCUDA\n").unwrap().1;
    assert!(cuda.contains(if cfg!(feature = "cuda") { "driver" } else { "--features cuda" }), "{report}");
}

#[test]
fn a_bad_setting_is_named_and_fails() {
    for name in ["ALLFOLD_TIMEOUT", "ALLFOLD_REPLACE_GLOO"] {
        let output = output_of(allfold("doctor").env(name, "soon"));
        let report = String::from_utf8_lossy(&output.stdout);
        let line = about(&report, "environment");
        assert!(line.starts_with("BROKEN") && line.contains(name), "{line}");
        assert!(!report.contains("is no setting"), "{report}");
        assert_eq!(output.status.code(), Some(1));
    }
}

#[test]
fn a_misspelt_setting_is_noted_and_no_documented_one_is() {
    let manual = std::fs::read_to_string("../../docs/machines.md").unwrap();
    let names = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let mut command = allfold("doctor");
    let report =
        success(output_of(command.envs(names.map(|name| (name, ""))).env("ALLFOLD_TRANSPRT", "tcp")));
    assert!(about(&report, "environment").contains("ALLFOLD_CUDA_DIRECT"), "{report}");
    assert!(about(&report, "unknown").starts_with("note unknown ALLFOLD_TRANSPRT is no setting"), "{report}");
    assert_eq!(report.matches("is no setting").count(), 1, "{report}");
}

#[test]
fn a_low_limit_and_a_missing_adapter_each_have_a_fix() {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "ulimit -n 100 && exec \"$0\" doctor", ALLFOLD]).env_clear();
    let report = success(output_of(command.env("WGPU_BACKEND", "noop").stdout(std::process::Stdio::piped())));
    assert!(about(&report, "open files").starts_with("note open files 100 fix: ulimit -n"), "{report}");
    if cfg!(feature = "wgpu") {
        assert!(about(&report, "adapters").contains("none was found fix: install"), "{report}");
    }
}
